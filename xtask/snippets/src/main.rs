//! Runs the Rust examples of the page named by its argument, in the working directory.

#![forbid(unsafe_code)]

use std::error::Error;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::Duration;

async fn follow(page: &str) -> Result<(), Box<dyn Error>> {
    match page {
        "readme" => include!(concat!(env!("OUT_DIR"), "/readme.rs")),
        "library" => include!(concat!(env!("OUT_DIR"), "/library.rs")),
        "auto" => include!(concat!(env!("OUT_DIR"), "/auto.rs")),
        _ => return Err(format!("there is no page {page:?}").into()),
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let page = std::env::args().nth(1).unwrap_or_default();
    let mut examples = pin!(follow(&page));
    loop {
        match examples
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
        {
            Poll::Ready(result) => return result,
            Poll::Pending => thread::sleep(Duration::from_millis(1)),
        }
    }
}
