//! A TCP relay that resets, cuts and stalls connections.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;
use rand::rngs::SmallRng;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;

use crate::ledger::Ledger;

/// Longer than an attempt's timeout, so what is passed on afterwards comes from a dead attempt.
const STALL: Duration = Duration::from_millis(400);

pub async fn start(
    at: SocketAddr,
    server: SocketAddr,
    ledger: Arc<Ledger>,
) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind(at).await?;
    let address = listener.local_addr();
    tokio::spawn(async move {
        let mut connections = 0u64;
        while let Ok((client, _)) = listener.accept().await {
            connections += 1;
            tokio::spawn(relay(client, server, ledger.clone(), connections));
        }
    });
    address
}

async fn relay(
    mut client: TcpStream,
    server: SocketAddr,
    ledger: Arc<Ledger>,
    number: u64,
) -> io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let dice = |way| ledger.dice((way, number));
    let ended = tokio::select! {
        ended = pass(from_client, to_server, "request", dice("up"), &ledger) => ended,
        ended = pass(from_server, to_client, "answer", dice("down"), &ledger) => ended,
    };
    if ended.is_err() {
        client.set_zero_linger()?;
        server.set_zero_linger()?;
    }
    Ok(())
}

/// `Ok` closes the connection with FIN, and `Err` with RST.
async fn pass(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    what: &str,
    mut dice: SmallRng,
    ledger: &Ledger,
) -> io::Result<()> {
    let mut buffer = vec![0; 16 << 10];
    loop {
        let length = from.read(&mut buffer).await?;
        match dice.random_range(0..2_000) {
            _ if length == 0 => return Ok(()),
            0..8 => {
                ledger.count(format!("fault {what} lost in a reset"));
                return Err(io::ErrorKind::ConnectionReset.into());
            }
            8..16 => {
                ledger.count(format!("fault {what} cut"));
                return to.write_all(&buffer[..dice.random_range(0..length)]).await;
            }
            16 => {
                ledger.count(format!("fault {what} stalled"));
                sleep(STALL).await;
            }
            _ => {}
        }
        to.write_all(&buffer[..length]).await?;
    }
}
