//! A relay that breaks its connections at random points.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::io::{AsyncReadExt, copy};
use tokio::net::TcpStream;

use super::server::raw;

/// Closes each of the first `breaks` connections to `address` after fewer than `most` bytes of its
/// answers. Returns its URL, and the count of those that it has broken.
pub async fn breaking(address: String, breaks: usize, most: u64) -> (String, Arc<AtomicUsize>) {
    let broken = Arc::new(AtomicUsize::new(0));
    let count = broken.clone();
    let url = raw(move |number, mut near| {
        let (address, count) = (address.clone(), count.clone());
        let limit = match count.load(SeqCst) < breaks {
            true => SmallRng::seed_from_u64(number as u64).random_range(0..most),
            false => u64::MAX,
        };
        async move {
            let mut far = TcpStream::connect(address).await?;
            far.set_nodelay(true)?;
            let ((mut requests, mut back), (answers, mut onward)) = (near.split(), far.split());
            let mut answers = answers.take(limit);
            tokio::select! {
                sent = copy(&mut requests, &mut onward) => sent,
                passed = copy(&mut answers, &mut back) => {
                    count.fetch_add((answers.limit() == 0).into(), SeqCst);
                    passed
                }
            }
        }
    });
    (url.await, broken)
}
