//! Accepting connections within the limit, and closing those that are idle or no longer wanted.

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use axum::body::{Body, HttpBody};
use axum::http::Request;
use axum::response::Response;
use bytes::Bytes;
use hyper::body::{Frame, Incoming, SizeHint};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::budget::Charge;
use crate::fault::Cause;
use crate::intake::Surplus;
use crate::lock;
use crate::routes::Routes;
use crate::service::Service;

/// So many connections beyond the limit get a probe answered, or are told why they are refused.
const SPARE_CONNECTIONS: usize = 64;
/// What such a connection gets to ask in, and a closing one to take its last bytes.
const MOMENT: Duration = Duration::from_secs(1);
/// What a connection gets to read the requests that were sent before the server was told to stop.
const LAST_CALL: Duration = Duration::from_millis(250);
/// How many connections the kernel keeps until they are accepted.
pub const LISTEN_QUEUE: u32 = 1024;
const MAX_STREAMS: u32 = 1024;

/// What all connections share. Each holds a clone, so the sender of `stop` can tell when all have
/// ended.
#[derive(Clone)]
pub struct Door {
    pub service: Arc<Service>,
    pub routes: Routes,
    pub stop: watch::Receiver<bool>,
}

impl Door {
    pub async fn accept_until_stopped(mut self, listener: TcpListener) {
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                _ = self.stop.wait_for(|&stop| stop) => break,
            };
            match accepted {
                Ok((stream, _)) => self.admit(stream),
                Err(error) => {
                    // Most likely there are too many open files, until some connection ends.
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(MOMENT / 10).await;
                }
            }
        }
        if let Err(error) = self.admit_waiting(listener) {
            tracing::warn!("cannot accept the last connections: {error}");
        }
    }

    /// Their clients may have sent whole requests. Tokio may not have heard of them yet, so this
    /// asks the kernel.
    fn admit_waiting(&self, listener: TcpListener) -> io::Result<()> {
        let listener = listener.into_std()?;
        for accepted in listener.incoming().take(LISTEN_QUEUE as usize + 1) {
            let stream = match accepted {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                accepted => accepted?,
            };
            stream.set_nonblocking(true)?;
            self.admit(TcpStream::from_std(stream)?);
        }
        Ok(())
    }

    fn admit(&self, stream: TcpStream) {
        let others = self.service.counters.connections.fetch_add(1, Relaxed);
        let excess = others.checked_sub(self.service.settings.max_connections);
        let connection = Arc::new(Connection {
            service: self.service.clone(),
            routes: self.routes.clone(),
            is_surplus: excess.is_some(),
            running: AtomicUsize::new(0),
            unsent: AtomicUsize::new(0),
            last_progress: Mutex::new(Instant::now()),
        });
        if excess.is_none_or(|excess| excess < SPARE_CONNECTIONS) {
            tokio::spawn(self.clone().serve(stream, connection));
        }
    }

    async fn serve(mut self, stream: TcpStream, connection: Arc<Connection>) {
        _ = stream.set_nodelay(true);
        let mut builder = Builder::new(TokioExecutor::new());
        (builder.http2())
            .max_concurrent_streams(MAX_STREAMS)
            // A client may cancel all of its requests at once.
            .max_pending_accept_reset_streams(MAX_STREAMS as usize);
        let shared = connection.clone();
        let answer = move |request| shared.clone().answer(request);
        let exchange =
            builder.serve_connection(TokioIo::new(stream), hyper::service::service_fn(answer));
        tokio::pin!(exchange);

        let patience = self.service.settings.client_timeout;
        let unwanted = async {
            match connection.is_surplus {
                true => sleep(MOMENT).await,
                false => connection.until_quiet(patience, patience).await,
            }
        };
        let stopped = async {
            _ = self.stop.wait_for(|&stop| stop).await;
            sleep(LAST_CALL).await;
        };
        tokio::select! {
            // Shutting down drops a request that has arrived but is unread, so reading goes first.
            biased;
            _ = &mut exchange => return,
            () = stopped => {}
            () = unwanted => {}
        }
        // This alone would wait for ever for a client that does not take part.
        exchange.as_mut().graceful_shutdown();
        connection.note_progress();
        tokio::select! {
            _ = exchange => {}
            () = connection.until_quiet(MOMENT, patience) => {}
        }
    }
}

struct Connection {
    service: Arc<Service>,
    routes: Routes,
    is_surplus: bool,
    /// Requests that have no response yet.
    running: AtomicUsize,
    /// Pieces of responses that the socket has not taken.
    unsent: AtomicUsize,
    last_progress: Mutex<Instant>,
}

impl Connection {
    async fn answer(
        self: Arc<Self>,
        mut request: Request<Incoming>,
    ) -> Result<Response<Tracked>, Infallible> {
        let _running = Work::new(&self, |it| &it.running);
        if self.is_surplus {
            request.extensions_mut().insert(Surplus);
        }
        let response = self.routes.respond(request.map(Body::new)).await;
        if let Some(&cause) = response.extensions().get() {
            self.service.counters.count(cause);
            if cause == Cause::Overloaded {
                self.service.pacer.wait().await;
            }
        }
        Ok(response.map(|body| Tracked(body, self)))
    }

    /// Returns when no request has run for `idle`, or for `stalled` if a response is still unsent.
    async fn until_quiet(&self, idle: Duration, stalled: Duration) {
        loop {
            let quiet = match self.running.load(Relaxed) {
                0 => lock(&self.last_progress).elapsed(),
                _ => Duration::ZERO,
            };
            if quiet >= idle && (quiet >= stalled || self.unsent.load(Relaxed) == 0) {
                return;
            }
            sleep(idle.checked_sub(quiet).unwrap_or(idle)).await;
        }
    }

    fn note_progress(&self) {
        *lock(&self.last_progress) = Instant::now();
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.service.counters.connections.fetch_sub(1, Relaxed);
    }
}

/// Is counted in one of a connection's counters until it is dropped.
struct Work(Arc<Connection>, fn(&Connection) -> &AtomicUsize);

impl Work {
    fn new(connection: &Arc<Connection>, counter: fn(&Connection) -> &AtomicUsize) -> Self {
        counter(connection).fetch_add(1, Relaxed);
        Self(connection.clone(), counter)
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        self.0.note_progress();
        self.1(&self.0).fetch_sub(1, Relaxed);
    }
}

/// A response's body, each piece of which is counted until the socket has taken it.
struct Tracked(Body, Arc<Connection>);

impl HttpBody for Tracked {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let Self(body, connection) = self.get_mut();
        let track = |bytes: Bytes| {
            Bytes::from_owner(Unsent {
                _charge: connection.service.budget.charge(bytes.len()),
                _work: Work::new(connection, |it| &it.unsent),
                bytes,
            })
        };
        (Pin::new(body).poll_frame(context)).map_ok(|frame| frame.map_data(track))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

struct Unsent {
    bytes: Bytes,
    _charge: Charge,
    _work: Work,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
