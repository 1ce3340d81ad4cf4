//! How four clients behave under load. It runs on paused time with fixed seeds.
//!
//! `cargo bench --bench simulation` prints the table and redraws `docs/load.svg`.

mod model;

use std::fmt::Write;

use self::model::{Client, Figures, HEALTHY_SECONDS, Load, simulate};

const CLIENTS: [(Client, &str, &str); 4] = [
    (Client::NoRetry, "no retry", "#999999"),
    (Client::Unbudgeted, "no budget", "#d55e00"),
    (Client::Tower, "tower's TpsBudget", "#e69f00"),
    (Client::Ours, "ours", "#0072b2"),
];

const LOADS: [(Load, &str); 7] = [
    (Load::Outage(1), "everything fails for 1 s"),
    (Load::Outage(60), "everything fails for 60 s"),
    (Load::Flaky, "10% of attempts fail"),
    (
        Load::FlakyBesideOutage,
        "the same, while another origin is down",
    ),
    (Load::Quiet, "one call a minute, all attempts fail"),
    (
        Load::ColdStart,
        "a new client, 200 calls that each fail once",
    ),
    (
        Load::SlowTail,
        "2% of attempts take 1 s; ours hedges after 30 ms",
    ),
];

fn main() -> Result<(), tower::BoxError> {
    println!(
        "| Load | {} |\n|---|---|---|---|---|",
        CLIENTS.map(|(_, name, _)| name).join(" | ")
    );
    for (load, name) in LOADS {
        let figures = CLIENTS.map(|(client, ..)| simulate(client, load));
        let cell = |figures: &Figures| match load {
            Load::SlowTail => format!("p99 {:?}, {:.3}", figures.p99, figures.requests_per_call),
            _ => format!(
                "{:.2}%, {:.3}",
                figures.success * 100.0,
                figures.requests_per_call
            ),
        };
        println!("| {name} | {} |", figures.each_ref().map(cell).join(" | "));
        if load == Load::Outage(60) {
            std::fs::write(
                concat!(env!("CARGO_MANIFEST_DIR"), "/docs/load.svg"),
                chart(&figures)?,
            )?;
        }
    }
    Ok(())
}

fn chart(figures: &[Figures]) -> Result<String, std::fmt::Error> {
    let x = |second: u64| 60 + second * 6;
    let y = |requests: u32| 290 - requests / 20;
    let mut svg = String::new();
    writeln!(
        svg,
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 330" font-family="sans-serif" font-size="13">"#
    )?;
    writeln!(svg, r#"<rect width="800" height="330" fill="white"/>"#)?;
    writeln!(
        svg,
        r##"<rect x="{}" y="40" width="360" height="250" fill="#f4f4f4"/>"##,
        x(HEALTHY_SECONDS)
    )?;
    writeln!(
        svg,
        r#"<text x="60" y="24">Requests a second at the upstream, for 1,000 calls a second and a 60 s outage (shaded)</text>"#
    )?;
    for requests in (0..=5_000).step_by(1_000) {
        writeln!(
            svg,
            r##"<path d="M60 {0}H660" stroke="#ddd"/><text x="54" y="{0}" dy="4" text-anchor="end">{requests}</text>"##,
            y(requests)
        )?;
    }
    for second in (0..=100).step_by(10) {
        writeln!(
            svg,
            r#"<text x="{}" y="310" text-anchor="middle">{second} s</text>"#,
            x(second)
        )?;
    }
    for (row, ((_, name, colour), figures)) in CLIENTS.iter().zip(figures).enumerate() {
        let points = (0..100)
            .zip(&figures.traffic)
            .map(|(second, requests)| format!("{},{}", x(second), y(*requests)));
        let points = points.collect::<Vec<_>>().join(" ");
        writeln!(
            svg,
            r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>"#
        )?;
        writeln!(
            svg,
            r#"<text x="672" y="{}" fill="{colour}">{name}</text>"#,
            60 + row * 20
        )?;
    }
    Ok(svg + "</svg>\n")
}
