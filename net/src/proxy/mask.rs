//! Overwrites secrets in an answer, since servers quote a key that they refuse. Lengths stay the same.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::HeaderMap;
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use hyper::header::HeaderValue;
use memchr::memmem;

/// A shorter value would match ordinary data.
const LEAST_LEN: usize = 8;

#[derive(Default)]
pub(super) struct Mask {
    values: Vec<String>,
    /// The end of the data so far, while it could be the start of a value.
    held: Vec<u8>,
}

impl Mask {
    pub fn new(mut values: Vec<String>) -> Self {
        values.retain(|value| value.len() >= LEAST_LEN);
        Self { values, held: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    fn cover(&self, data: &mut [u8]) {
        for value in &self.values {
            for at in Vec::from_iter(memmem::find_iter(data, value)) {
                data[at..at + value.len()].fill(b'*');
            }
        }
    }

    pub fn cover_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut().filter(|_| !self.is_empty()) {
            let mut bytes = value.as_bytes().to_vec();
            self.cover(&mut bytes);
            *value = HeaderValue::from_bytes(&bytes).expect("it was a value, and stars may be in one");
        }
    }

    /// What can be passed on, now that `data` has come.
    fn pass(&mut self, data: Bytes) -> Bytes {
        if self.is_empty() {
            return data;
        }
        let mut all = std::mem::take(&mut self.held);
        all.extend_from_slice(&data);
        self.cover(&mut all);
        let begun =
            |value: &String| (1..value.len()).rev().find(|len| all.ends_with(&value.as_bytes()[..*len]));
        self.held = all.split_off(all.len() - self.values.iter().filter_map(begun).max().unwrap_or(0));
        all.into()
    }
}

/// An answer's body, as the guest gets it.
pub(super) struct Masked {
    mask: Mask,
    body: Option<Incoming>,
    trailers: Option<HeaderMap>,
}

impl Masked {
    pub fn new(mask: Mask, body: Incoming) -> Self {
        Self { mask, body: Some(body), trailers: None }
    }

    /// The proxy's own words.
    pub fn text(text: String) -> Self {
        Self { mask: Mask { values: Vec::new(), held: text.into() }, body: None, trailers: None }
    }
}

impl Body for Masked {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self { mask, body, trailers } = &mut *self;
        while let Some(rest) = body {
            match ready!(Pin::new(rest).poll_frame(context)).transpose()?.map(Frame::into_data) {
                Some(Ok(data)) => return Poll::Ready(Some(Ok(Frame::data(mask.pass(data))))),
                Some(Err(other)) => *trailers = other.into_trailers().ok(),
                None => *body = None,
            }
        }
        if !mask.held.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut mask.held).into()))));
        }
        trailers.iter_mut().for_each(|trailers| mask.cover_headers(trailers));
        Poll::Ready(trailers.take().map(|trailers| Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
            && self.mask.held.is_empty()
            && self.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.body.as_ref().map_or(Some(0), |body| body.size_hint().exact());
        rest.map(|rest| SizeHint::with_exact(rest + self.mask.held.len() as u64)).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_covered_wherever_the_data_is_cut_and_nothing_else_waits() {
        let text = b"no sk-sk-12345678, sk-12345678 sk-123\n";
        for size in 1..=text.len() {
            let mut mask = Mask::new(vec!["sk-12345678".into(), "no".into()]);
            let passed =
                Vec::from_iter(text.chunks(size).flat_map(|chunk| mask.pass(Bytes::copy_from_slice(chunk))));
            assert_eq!(String::from_utf8(passed).unwrap(), "no sk-***********, *********** sk-123\n");
        }
    }
}
