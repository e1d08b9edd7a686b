//! A response's body that is sent from where its pieces lie.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::{Body, HttpBody};
use axum::http::HeaderMap;
use bytes::Bytes;
use hyper::body::{Frame, SizeHint};

pub fn body(pieces: impl IntoIterator<Item = Bytes>, trailers: Option<HeaderMap>) -> Body {
    let data = pieces.into_iter().collect();
    Body::new(Pieces { data, trailers })
}

struct Pieces {
    data: VecDeque<Bytes>,
    trailers: Option<HeaderMap>,
}

impl HttpBody for Pieces {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let data = self.data.pop_front().map(Frame::data);
        let frame = data.or_else(|| self.trailers.take().map(Frame::trailers));
        Poll::Ready(frame.map(Ok))
    }

    /// An exact size becomes a `content-length`, which gRPC's responses do not have.
    fn size_hint(&self) -> SizeHint {
        match self.trailers {
            Some(_) => SizeHint::new(),
            None => SizeHint::with_exact(self.data.iter().map(|it| it.len() as u64).sum()),
        }
    }
}
