//! Receives a request's body, within the limits on its size, its time, and the memory that all bodies take.

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use futures_util::StreamExt;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use crate::error::{Error, ErrorKind, Result};
use crate::limits::{BODY_BYTES, BUFFERED_BYTES, CLIENT_TIMEOUT};

static MEMORY: Semaphore = Semaphore::const_new(BUFFERED_BYTES);

pub struct Upload {
    bytes: Vec<u8>,
    _memory: SemaphorePermit<'static>,
}

impl Upload {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Memory is claimed as bytes arrive, since a length in a header costs its sender nothing.
    async fn receive(body: Body, memory: &'static Semaphore) -> Result<Self> {
        let claim = |bytes: usize| {
            let busy = |_| Error::new(ErrorKind::Unavailable, "too many large requests are arriving at once");
            memory.try_acquire_many(bytes as u32).map_err(busy)
        };
        let (mut chunks, mut bytes, mut claimed) = (body.into_data_stream(), Vec::new(), claim(0)?);
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|_| Error::new(ErrorKind::Malformed, "the body was cut short"))?;
            if bytes.len() + chunk.len() > BODY_BYTES {
                return Err(Error::new(ErrorKind::TooLarge, format!("the body is over {BODY_BYTES} bytes")));
            }
            claimed.merge(claim(chunk.len())?);
            bytes.extend_from_slice(&chunk);
        }
        Ok(Self { bytes, _memory: claimed })
    }
}

impl<S: Sync> FromRequest<S> for Upload {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let late =
            |_| Error::new(ErrorKind::Timeout, format!("the body took over {CLIENT_TIMEOUT:?} to arrive"));
        timeout(CLIENT_TIMEOUT, Self::receive(request.into_body(), &MEMORY)).await.map_err(late)?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn bodies_share_one_budget_until_they_are_dropped() {
        static FIVE_BYTES: Semaphore = Semaphore::const_new(5);
        let receive = || Upload::receive("abc".into(), &FIVE_BYTES);
        let first = receive().await.unwrap();
        assert_eq!(receive().await.err().unwrap().kind, ErrorKind::Unavailable);
        drop(first);
        assert_eq!(receive().await.unwrap().bytes(), b"abc");
    }
}
