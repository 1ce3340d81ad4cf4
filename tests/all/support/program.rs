//! Servers that are other programs.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Stdio;

use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use super::ms;
use super::server::closed_port;

/// It is killed when this is dropped.
pub struct Program {
    _process: Child,
}

pub fn free_address() -> SocketAddr {
    closed_port().1.local_addr().unwrap()
}

/// Runs the current test again in another process, which finds its `role` in this `variable`.
pub fn this_test_as(variable: &str, role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([
        "--ignored",
        "--exact",
        std::thread::current().name().unwrap(),
    ]);
    command
        .env(variable, role)
        .stdout(Stdio::null())
        .kill_on_drop(true);
    command
}

impl Program {
    /// Returns once it listens at this `address`.
    pub async fn start(command: &mut Command, address: SocketAddr) -> Self {
        let command = command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .kill_on_drop(true);
        let process = command
            .spawn()
            .unwrap_or_else(|error| panic!("{command:?}: {error}"));
        for _ in 0..1_200 {
            if TcpStream::connect(address).await.is_ok() {
                return Self { _process: process };
            }
            tokio::time::sleep(ms(25)).await;
        }
        panic!("{command:?} does not listen")
    }

    /// Valkey without a file, and with these further `options`.
    #[cfg(feature = "redis")]
    pub async fn valkey(address: SocketAddr, options: &[&str]) -> Self {
        let mut command = Command::new("valkey-server");
        command.args(["--bind", "127.0.0.1", "--save", "", "--port"]);
        Self::start(
            command.arg(address.port().to_string()).args(options),
            address,
        )
        .await
    }

    /// nginx in this `folder`, with `config` in its `http` block.
    pub async fn nginx(folder: &Path, config: &str, address: SocketAddr) -> Self {
        Self::nginx_with(&[], folder, config, address).await
    }

    /// The same, with these of Debian's `modules`.
    pub async fn nginx_with(
        modules: &[&str],
        folder: &Path,
        config: &str,
        address: SocketAddr,
    ) -> Self {
        let load = |name| format!("load_module /usr/lib/nginx/modules/ngx_{name}_module.so;");
        let modules: String = modules.iter().map(load).collect();
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|name| format!("{name}_temp_path temp;"))
            .concat();
        let config = format!(
            "{modules} daemon off; master_process off; pid pid; error_log stderr; events {{}}
             http {{ access_log off; {temporary} {config} }}"
        );
        std::fs::write(folder.join("nginx.conf"), config).unwrap();
        let mut command = Command::new("nginx");
        command
            .arg("-p")
            .arg(folder)
            .args(["-c", "nginx.conf", "-e", "stderr"]);
        Self::start(&mut command, address).await
    }
}
