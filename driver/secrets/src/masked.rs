//! A response with each secret's value turned back into its placeholder.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::{CONTENT_LENGTH, HeaderValue};
use hyper::{HeaderMap, Response};

use crate::replace::Replacer;

pub struct Masked {
    /// `None` once it has ended.
    body: Option<Incoming>,
    masks: Replacer,
    trailers: Option<HeaderMap>,
}

pub fn mask(response: Response<Incoming>, masks: Replacer) -> Response<Masked> {
    let (mut head, body) = response.into_parts();
    mask_headers(&mut head.headers, &masks);
    head.extensions.remove::<ReasonPhrase>();
    // Only the whole body would tell the new length, and waiting for that would delay it.
    if !masks.keeps_length() && !body.is_end_stream() {
        head.headers.remove(CONTENT_LENGTH);
    }
    let body = (!body.is_end_stream()).then_some(body);
    Response::from_parts(head, Masked { body, masks, trailers: None })
}

fn mask_headers(headers: &mut HeaderMap, masks: &Replacer) {
    for value in headers.values_mut() {
        // Whatever replaces a value has only characters that a header may have.
        *value = HeaderValue::from_bytes(&masks.replace(value.as_bytes())).unwrap_or(HeaderValue::from_static(""));
    }
}

impl Masked {
    /// Returns what can be passed on so far.
    fn take(&mut self, frame: Option<Frame<Bytes>>) -> Bytes {
        match frame.map(Frame::into_data) {
            Some(Ok(data)) => self.masks.push(&data).into(),
            last => {
                self.body = None;
                self.trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                self.masks.finish().into()
            }
        }
    }
}

impl Body for Masked {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        while let Some(body) = &mut self.body {
            let frame = ready!(Pin::new(body).poll_frame(context)).transpose()?;
            let data = self.take(frame);
            if !data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
        }
        let Some(mut trailers) = self.trailers.take() else { return Poll::Ready(None) };
        mask_headers(&mut trailers, &self.masks);
        Poll::Ready(Some(Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_none() && self.trailers.is_none()
    }
}
