//! A request's body on its way to the server.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming};

use crate::exchange::Exchange;
use crate::job::Outcome;
use crate::lookout::Lookout;

/// It goes out as it is, and each placeholder in it is reported.
pub struct Upload {
    /// `None` once it has ended.
    body: Option<Incoming>,
    lookout: Lookout,
    exchange: Arc<Exchange>,
}

impl Upload {
    pub fn new(body: Incoming, lookout: Lookout, exchange: Arc<Exchange>) -> Self {
        Self { body: Some(body), lookout, exchange }
    }

    fn inspect(&mut self, frame: &Frame<Bytes>) {
        for name in frame.data_ref().map(|data| self.lookout.see(data)).unwrap_or_default() {
            self.exchange.report(name, Outcome::Withheld("its placeholder was sent in a body".into()));
        }
        if let Some(trailers) = frame.trailers_ref() {
            self.exchange.report_strays(trailers, &mut self.lookout);
        }
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let next = ready!(Pin::new(body).poll_frame(context));
        match &next {
            Some(Ok(frame)) => self.inspect(frame),
            Some(Err(_)) | None => self.body = None,
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }
}

impl Drop for Upload {
    /// The server has answered early. Were the rest refused, a client could take that for a failure, and miss the answer.
    fn drop(&mut self) {
        if let Some(mut rest) = self.body.take().filter(|body| !body.is_end_stream()) {
            tokio::spawn(async move { while let Some(Ok(_)) = rest.frame().await {} });
        }
    }
}
