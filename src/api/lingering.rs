//! The body of a request, which is read to its end even if the request is refused. Most clients send
//! all of theirs before they look for an answer, and would learn only that the connection broke.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::{runtime::Handle, time::timeout};

const PATIENCE: Duration = Duration::from_secs(30);

pub struct Lingering {
    /// `None` after its end.
    rest: Option<Incoming>,
    /// It may be dropped on any thread.
    runtime: Handle,
}

impl Lingering {
    pub fn new(body: Incoming) -> Self {
        Self {
            rest: Some(body),
            runtime: Handle::current(),
        }
    }
}

impl Body for Lingering {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some(rest) = &mut self.rest else {
            return Poll::Ready(None);
        };
        let frame = ready!(Pin::new(rest).poll_frame(context));
        self.rest.take_if(|_| !matches!(frame, Some(Ok(_))));
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.rest.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        (self.rest.as_ref()).map_or(SizeHint::with_exact(0), Incoming::size_hint)
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        if let Some(mut rest) = self.rest.take().filter(|rest| !rest.is_end_stream()) {
            let drain = async move { while let Some(Ok(_)) = rest.frame().await {} };
            self.runtime.spawn(async { timeout(PATIENCE, drain).await });
        }
    }
}
