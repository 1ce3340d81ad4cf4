//! Keyless payments on sockets, from a client that is killed, to a server that loses answers,
//! commits late and restarts.

use std::collections::HashMap;
use std::env;
use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, stream};
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tower::{BoxError, Layer, ServiceExt};
use tower_safe_retry::{
    Backoff, Lookup, Policy, PreviouslySent, ReconcileLayer, Report, RequestHead, SafeRetry,
};

use crate::support::ms;
use crate::support::program::{free_address, this_test_as};
use crate::support::server::{Protocol, client};

const PAYMENTS: usize = 100_000;
/// Tells the test's own program to be the client. It has the run's number, the server and the journal.
const AS_CLIENT: &str = "PAYMENTS_CLIENT";

struct Books {
    charges: Vec<u8>,
    /// For each order, the number below which a send is refused.
    cancelled: Vec<u64>,
    /// How many late commits a cancel has stopped.
    fenced: usize,
    paid: usize,
    random: SmallRng,
}

impl Books {
    fn commit(&mut self, order: usize, number: u64) -> u16 {
        if number < self.cancelled[order] {
            self.fenced += 1;
            return 410;
        }
        self.charges[order] += 1;
        self.paid += 1;
        201
    }
}

fn answer(books: &Arc<Mutex<Books>>, request: &Request<Incoming>) -> Result<u16, BoxError> {
    let order: usize = request.uri().path()[1..].parse()?;
    let number: u64 = request.headers()["send-number"].to_str()?.parse()?;
    let mut open = books.lock().unwrap();
    let (fault, delay) = (
        open.random.random_range(0..100),
        open.random.random_range(0..40),
    );
    let status = match (request.method().as_str(), fault) {
        (_, 0..2) => return Err("lost before it is read".into()),
        ("PUT", _) if open.charges[order] > 0 => 200,
        ("PUT", _) => {
            open.cancelled[order] = open.cancelled[order].max(number);
            410
        }
        _ if order.is_multiple_of(50) => 402,
        (_, 10..14) => {
            let books = books.clone();
            tokio::spawn(async move {
                sleep(ms(delay)).await;
                books.lock().unwrap().commit(order, number);
            });
            504
        }
        _ => open.commit(order, number),
    };
    match fault {
        2..6 => Err("the answer is lost".into()),
        6..8 => Ok(500),
        _ => Ok(status),
    }
}

async fn serve(address: SocketAddr, books: Arc<Mutex<Books>>) {
    let (listener, mut connections) = (TcpListener::bind(address).await.unwrap(), JoinSet::new());
    while let Ok((stream, _)) = listener.accept().await {
        let books = books.clone();
        let service = hyper::service::service_fn(move |request| {
            let respond = |status| Ok(Response::builder().status(status).body(String::new())?);
            std::future::ready::<Result<_, BoxError>>(answer(&books, &request).and_then(respond))
        });
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        while connections.try_join_next().is_some() {}
    }
}

/// The last word that the journal has for each order.
fn read(journal: &Path) -> HashMap<usize, String> {
    let text = std::fs::read_to_string(journal).unwrap();
    let entry = |line: &str| {
        let (order, word) = line.strip_suffix('.')?.split_once(' ')?;
        Some((order.parse().ok()?, word.to_owned()))
    };
    text.lines().filter_map(entry).collect()
}

async fn pay_all(run: u64, server: &str, journal: &Path) {
    let (earlier, file) = (
        &read(journal),
        &File::options().append(true).open(journal).unwrap(),
    );
    let note = |order, word| {
        { file }
            .write_all(format!("\n{order} {word}.").as_bytes())
            .unwrap()
    };
    let numbers = Arc::new(AtomicU64::new(run << 32));
    let numbered = client(Protocol::Http1).map_request(move |mut request: Request<String>| {
        request
            .headers_mut()
            .insert("send-number", numbers.fetch_add(1, Relaxed).into());
        request
    });
    let policy = Policy::new()
        .max_attempts(20)
        .backoff(Backoff::exponential(ms(2), ms(200)));
    let inner = SafeRetry::new(numbered, policy.clone().retry_unsent(true));
    let lookups = inner.clone();
    let layer = ReconcileLayer::new(policy, move |head: &RequestHead, _: &Report| {
        let cancel = Request::put(format!("http://{}{}", head.authority(), head.path()));
        let found = lookups.clone().oneshot(cancel.body(String::new()).unwrap());
        async {
            found
                .await
                .map(|response| match response.status().as_u16() {
                    200 => Lookup::Applied(response),
                    410 => Lookup::Cancelled,
                    _ => Lookup::Unknown,
                })
        }
    });
    let payments = &layer.layer(inner);

    let pay = async |order: usize| {
        let mut request = Request::post(format!("http://{server}/{order}"));
        match earlier.get(&order).map(String::as_str) {
            Some("begun") => request = request.extension(PreviouslySent),
            Some(_) => return,
            None => note(order, "begun"),
        }
        let result = payments
            .clone()
            .oneshot(request.body("amount=10".into()).unwrap())
            .await;
        let status = result.as_ref().ok().map(|it| it.status().as_u16());
        note(
            order,
            match (status, Report::of(&result)) {
                (Some(200 | 201), _) if earlier.contains_key(&order) => "paid after the crash",
                (Some(200 | 201), Some(report)) if report.is_reconciled() => "paid after a lookup",
                (Some(200 | 201), _) => "paid",
                (Some(402), _) => "declined",
                (_, Some(report)) if !report.may_have_applied() => "not applied",
                _ => "in doubt",
            },
        );
    };
    stream::iter(0..PAYMENTS).for_each_concurrent(64, pay).await;
}

#[tokio::test]
#[ignore = "takes half a minute"]
async fn no_payment_is_charged_twice_or_left_in_doubt() {
    if let Ok(arguments) = env::var(AS_CLIENT) {
        let arguments: Vec<_> = arguments.splitn(3, ' ').collect();
        return pay_all(
            arguments[0].parse().unwrap(),
            arguments[1],
            arguments[2].as_ref(),
        )
        .await;
    }
    let (address, journal) = (free_address(), tempfile::NamedTempFile::new().unwrap());
    let books = Arc::new(Mutex::new(Books {
        charges: vec![0; PAYMENTS],
        cancelled: vec![0; PAYMENTS],
        fenced: 0,
        paid: 0,
        random: SmallRng::seed_from_u64(1),
    }));
    let start_client = |run| {
        this_test_as(
            AS_CLIENT,
            &format!("{run} {address} {}", journal.path().display()),
        )
        .spawn()
        .unwrap()
    };

    let story = async {
        let (mut server, mut client) =
            (tokio::spawn(serve(address, books.clone())), start_client(0));
        for tenth in 1..10 {
            while books.lock().unwrap().paid < tenth * PAYMENTS / 10 {
                assert!(client.try_wait().unwrap().is_none());
                sleep(ms(5)).await;
            }
            if tenth % 3 == 0 {
                client.kill().await.unwrap();
                client = start_client(tenth);
            } else {
                server.abort();
                sleep(ms(100)).await;
                server = tokio::spawn(serve(address, books.clone()));
            }
        }
        assert!(client.wait().await.unwrap().success());
        // Every late commit has had its turn by then.
        sleep(ms(100)).await;
    };
    timeout(ms(600_000), story).await.unwrap();

    let (results, books, mut counts) =
        (read(journal.path()), books.lock().unwrap(), HashMap::new());
    for (order, charges) in books.charges.iter().enumerate() {
        let result = results[&order].as_str();
        assert_eq!(
            *charges,
            u8::from(result.starts_with("paid")),
            "{order}: {result}"
        );
        *counts.entry(result).or_insert(0) += 1;
    }
    println!("{counts:?}; {} late commits were refused", books.fenced);
    assert!(!counts.contains_key("in doubt") && !counts.contains_key("begun"));
    assert!(
        counts["paid after a lookup"] > 0 && counts["paid after the crash"] > 0 && books.fenced > 0
    );
}
