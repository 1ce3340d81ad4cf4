//! Runs the tests of `browser-page` in headless Chromium, in a page and in a worker.
//!
//! Its argument is that crate's `.wasm` file. It needs `chromium` on the path.

mod api;

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::{get, post};
use tokio::net::TcpListener;
use tokio::process::Command;
use tokio::sync::mpsc;
use tokio::time::timeout;
use wasm_bindgen_cli_support::Bindgen;

const PAGE: &str = r#"<script type="module" src="/run.js"></script>
    <script>new Worker("/run.js", {type: "module"})</script>"#;

/// Both the page and the worker run it.
const SCRIPT: &str = r#"
    import init, {run} from "/tests.js";
    let told = Promise.resolve();
    const post = body => fetch("/tell", {method: "POST", body});
    globalThis.tell = line => { told = told.then(() => post(`${globalThis.document ? "page" : "worker"} ${line}`)) };
    init("/tests.wasm").then(() => run("ORIGIN")).catch(error => tell(`failed: ${error}`));
"#;

/// Returns its origin.
async fn serve(router: Router) -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let origin = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(origin)
}

#[tokio::main]
async fn main() -> Result<()> {
    let module = std::env::args()
        .nth(1)
        .context("give the .wasm file of browser-page")?;
    let mut bound = Bindgen::new()
        .input_path(module)
        .web(true)?
        .generate_output()?;
    let (teller, mut lines) = mpsc::unbounded_channel();
    let file =
        |kind: &'static str, content: Vec<u8>| get(async move || ([(CONTENT_TYPE, kind)], content));
    let script = SCRIPT.replace("ORIGIN", &serve(api::router()).await?);
    let site = Router::new()
        .route("/", file("text/html", PAGE.into()))
        .route("/run.js", file("text/javascript", script.into()))
        .route("/tests.js", file("text/javascript", bound.js().into()))
        .route(
            "/tests.wasm",
            file("application/wasm", bound.wasm_mut().emit_wasm()),
        )
        .route(
            "/tell",
            post(async move |line: String| _ = teller.send(line)),
        );

    let profile = tempfile::tempdir()?;
    let mut chromium = Command::new("chromium")
        .args([
            "--headless",
            "--disable-gpu",
            "--no-first-run",
            "--disable-sync",
        ])
        .args([
            "--disable-background-networking",
            "--disable-component-update",
        ])
        // It has no business beyond the loopback.
        .args([
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ])
        // It refuses to start as root with its sandbox.
        .args(
            rustix::process::geteuid()
                .is_root()
                .then_some("--no-sandbox"),
        )
        .arg(format!("--user-data-dir={}", profile.path().display()))
        .arg(serve(site).await?)
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .context("cannot start chromium")?;
    let mut running = 2;
    while running > 0 {
        let line = timeout(Duration::from_secs(120), lines.recv())
            .await?
            .context("the site has ended")?;
        println!("{line}");
        ensure!(!line.contains("failed:"), "a test has failed");
        running -= usize::from(line.ends_with(" done"));
    }
    Ok(chromium.kill().await?)
}
