//! The `gateway` example beside HAProxy, over the same replicas at the same time.

#[path = "../../examples/gateway/callers.rs"]
mod callers;
#[path = "../../examples/gateway/proxy.rs"]
mod proxy;
#[path = "../../examples/gateway/replica.rs"]
mod replica;

use std::net::SocketAddr;

use tokio::process::{Child, Command};
use tokio::time::sleep;
use tower_safe_retry::{Endpoints, Policy};

use self::callers::{Kind, failed_calls};
use self::replica::{Ledger, Mode, Replica};
use crate::support::ms;
use crate::support::server::closed_port;

const CALLS: usize = 1_500;
const CHANCE: usize = 4;

/// It retries all that it safely can: any failed connect, and any failure of a GET or a keyed POST.
const CONFIG: &str = "
defaults
    mode http
    timeout connect 500ms
    timeout server 1s
    timeout client 30s
    retries 3
    option redispatch 1
    retry-on all-retryable-errors
listen gateway
    balance leastconn
    option httpchk GET /health
    default-server check inter 1s fall 2 rise 1
    http-request disable-l7-retry if METH_POST !{ req.hdr(idempotency-key) -m found }
";

async fn start_haproxy(replicas: &[Replica]) -> (SocketAddr, Child) {
    let address = closed_port().1.local_addr().unwrap();
    let mut config = format!("{CONFIG}    bind {address}\n");
    for (index, replica) in replicas.iter().enumerate() {
        config += &format!("    server replica{index} {}\n", replica.address);
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config).unwrap();
    let mut command = Command::new("haproxy");
    let child = command
        .args(["-q", "-db", "-f"])
        .arg(file.path())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    for _ in 0..200 {
        if tokio::net::TcpStream::connect(address).await.is_ok() {
            return (address, child);
        }
        sleep(ms(25)).await;
    }
    panic!("HAProxy did not start");
}

/// Gives the first replica this fault for 4 s. `Draining` restarts all three in turn instead.
async fn disturb(fault: Mode, replicas: &mut [Replica], ledger: &Ledger) {
    sleep(ms(1_000)).await;
    let (count, lasts) = if fault == Mode::Draining {
        (3, 1_000)
    } else {
        (1, 4_000)
    };
    for replica in &mut replicas[..count] {
        replica.set(fault).await;
        sleep(ms(lasts)).await;
        match fault {
            Mode::Draining => *replica = restart(replica.address, ledger).await,
            Mode::Killed => {}
            _ => replica.set(Mode::Healthy).await,
        }
        sleep(ms(1_000)).await;
    }
}

/// Some other connection may have taken the port for a moment.
async fn restart(address: SocketAddr, ledger: &Ledger) -> Replica {
    for _ in 0..1_000 {
        if let Ok(replica) = Replica::start(address, ledger.clone()).await {
            return replica;
        }
        sleep(ms(10)).await;
    }
    panic!("{address} stays taken");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs haproxy"]
async fn the_gateway_keeps_up_with_haproxy_through_each_fault_and_repeats_no_write() {
    println!("| Fault | Ours | HAProxy | Writes applied twice |\n|---|---|---|---|");
    // Only a POST without a key may fail, and only one that the replica got before it was ejected.
    // Five failures eject it, and the calls that it already holds by then fail too.
    for (fault, most, name) in [
        (Mode::Killed, 4, "one replica is killed"),
        (Mode::Unavailable, 5, "one answers 503 at once for 4 s"),
        (Mode::Hanging, 6, "one hangs for 4 s"),
        (Mode::Draining, 2, "all restart in turn, each down for 1 s"),
    ] {
        let (ledger, mut replicas) = (Ledger::default(), Vec::new());
        for _ in 0..3 {
            replicas.push(
                Replica::start("127.0.0.1:0".parse().unwrap(), ledger.clone())
                    .await
                    .unwrap(),
            );
        }
        let origins = replicas
            .iter()
            .map(|replica| format!("http://{}", replica.address));
        let gateway = proxy::start(
            Policy::mesh().endpoints(Endpoints::new(origins).unwrap()),
            axum::Router::new(),
        )
        .await
        .unwrap();
        let (haproxy, _process) = start_haproxy(&replicas).await;

        let calls = |proxy| failed_calls(proxy, CALLS, &[Kind::Get, Kind::KeyedPost, Kind::Post]);
        let (ours, theirs, ()) = tokio::join!(
            calls(gateway),
            calls(haproxy),
            disturb(fault, &mut replicas, &ledger)
        );
        println!(
            "| {name} | {} | {} | {} |",
            ours.len(),
            theirs.len(),
            ledger.applied_twice()
        );
        assert_eq!(ledger.applied_twice(), 0, "{name}");
        assert!(
            ours.iter().all(|kind| *kind == Kind::Post),
            "{name}: {ours:?}"
        );
        assert!(ours.len() <= most, "{name}: {} calls failed", ours.len());
        // Which POSTs a failing replica holds is chance.
        assert!(ours.len() <= theirs.len() + CHANCE, "{name}");
        // Between two of its health checks, HAProxy sends the fastest replica the most calls.
        assert!(
            fault != Mode::Unavailable || theirs.len() > most,
            "the fault had no effect"
        );
    }
}
