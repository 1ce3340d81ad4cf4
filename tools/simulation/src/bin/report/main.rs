//! How clients behave under load. It runs on paused time with fixed seeds.
//!
//! `cargo run --release -p simulation` prints the tables of `docs/simulation.md` and redraws its plots.
//! With the argument `fleet` or `quotas`, it prints only those.

mod chart;

use http::Method;
use tower::BoxError;
use tower_safe_retry::Pacing;

use self::chart::Chart;
use simulation::fleet;
use simulation::model::{
    Client, Fault, Figures, Load, requests_through_three_proxies, simulate, simulate_method,
};
use simulation::outages::{Grid, RATES};
use simulation::pacing::batch::Batch;
use simulation::pacing::server::{Quota, Says};
use simulation::pacing::{overload, quotas};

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

const FAULTS: [(Fault, &str); 5] = [
    (Fault::Refuses, "refuses"),
    (Fault::Unavailable, "answers 503 at once"),
    (Fault::Hangs, "hangs"),
    (Fault::FailsAThird, "fails a third of its requests"),
    (Fault::AsksToWait, "says 503 and `Retry-After: 60`"),
];

const OUTAGES: [(Load, &str); 5] = [
    (Load::Outage(1), "everything fails for 1 s"),
    (Load::Outage(60), "everything fails for 60 s"),
    (Load::Flaky, "10% of attempts fail"),
    (Load::HalfFail, "50% of attempts fail"),
    (
        Load::StalledQueue,
        "the minute after a queueing server stalls for 10 s",
    ),
];

fn main() -> Result<(), BoxError> {
    let part = std::env::args().nth(1);
    if part.as_deref() != Some("quotas") {
        fleets();
    }
    if part.as_deref() != Some("fleet") {
        quotas()?;
    }
    if part.is_some() {
        return Ok(());
    }
    overload();
    outages();
    budgets()?;
    replicas();
    breaker()?;

    println!(
        "\n| Usual latency | p99 without hedging | p99 | Requests a call |\n|---|---|---|---|"
    );
    for usual in [10, 200] {
        let [plain, hedged] = [Client::Ours, Client::Percentile]
            .map(|client| simulate(client, Load::SlowTailAround(usual)));
        println!(
            "| {usual} ms | {:?} | {:?} | {:.3} |",
            plain.p99, hedged.p99, hedged.requests_per_call
        );
    }
    let [plain, marked] = [false, true].map(requests_through_three_proxies);
    println!("\nThrough three proxies: {plain} requests, or {marked} with `mark_exhausted`.");
    Ok(())
}

fn fleets() {
    println!("| Load | Figure | Target | Worst |\n|---|---|---|---|");
    for row in fleet::ROWS {
        let cells = fleet::MEMBERS.map(|members| row.cells(members, 1));
        for (index, worst) in row.worst(cells.concat()).iter().enumerate() {
            println!("| {} | {worst} |", if index == 0 { row.name } else { "" });
        }
    }
    println!(
        "\n| Members | It says what remains | without a fleet | It is silent | without a fleet |\n|---|---|---|---|---|"
    );
    for members in fleet::MEMBERS {
        print!("| {members} |");
        for says in [
            [Says::OpenAi, Says::GitHub],
            [Says::Nothing, Says::RetryAfter],
        ] {
            for has_fleet in [true, false] {
                let load = fleet::load::Load {
                    has_fleet,
                    ..fleet::load::Load::new(members, 1)
                };
                print!(" {:.1}% |", fleet::refused_without_a_limit(load, says));
            }
        }
        println!();
    }
    println!();
}

fn quotas() -> Result<(), BoxError> {
    println!("| The server | Target: refused, speed | Pacing | Plain backoff |\n|---|---|---|---|");
    for row in quotas::ROWS {
        let cells = row.cells(1).into_iter();
        let paced = quotas::Worst::of(cells.clone().map(|cell| row.paced(cell)));
        let plain = quotas::Worst::of(cells.map(|cell| cell.run(|| None)));
        let remark = if row.holds(paced) { "" } else { ", missed" };
        println!(
            "| {} | {} | {paced}{remark} | {plain} |",
            row.name,
            row.target()
        );
    }

    let batch = Batch {
        quota: Quota::Changing(100.0, 20.0),
        says: Says::Nothing,
        clients: 1,
        workers: 200,
        delay: 10,
        seed: 1,
    };
    let requests = batch.run(|| Some(Pacing::new())).requests;
    let sent: Vec<_> = requests.iter().map(|(at, _)| *at).collect();
    let refused = requests
        .iter()
        .filter(|(_, is_ok)| !is_ok)
        .map(|(at, _)| *at);
    let allowed = (0..60_000).step_by(10).chain((60_000..200_000).step_by(50));
    let chart = Chart {
        title: "Requests a second, against a quota that the server does not state and that falls (shaded)",
        shown: 0..200_000,
        shaded: 60_000..200_000,
        top: 150,
    };
    let series = [
        ("the true rate", "#999999", &allowed.collect::<Vec<_>>()[..]),
        ("sent, at the learnt rate", "#0072b2", &sent),
        ("refused", "#d55e00", &refused.collect::<Vec<_>>()),
    ];
    Ok(save("pacing.svg", chart.draw(&series)?)?)
}

fn overload() {
    println!(
        "\n| Load, over the server's capacity | Target | Pacing | Plain backoff |\n|---|---|---|---|"
    );
    for row in overload::ROWS {
        let cells = row.cells(&[50.0, 500.0], 1);
        let [paced, plain] = [true, false].map(|is_paced| {
            let figures = cells
                .iter()
                .map(|cell| cell.run(is_paced.then(Pacing::new)));
            figures.fold(f64::INFINITY, f64::min)
        });
        let remark = if paced >= row.target { "" } else { ", missed" };
        println!(
            "| {} | {}% | {paced:.1}%{remark} | {plain:.1}% |",
            row.name, row.target
        );
    }
    let [paced, shared] = [true, false].map(overload::delay_beside_hanging_hosts);
    println!(
        "| 100 hosts, of which 10 hang: the others' longest delay | 0 s | {paced:?} | {shared:?} |\n"
    );
}

fn outages() {
    let grid = Grid {
        rates: &RATES,
        seed: 1,
    };
    println!("| Figure | Target | Worst | In the cell |\n|---|---|---|---|");
    for row in [
        Grid::restart,
        Grid::backlog,
        Grid::bad_route,
        Grid::short_deadline,
        Grid::bad_endpoint,
        Grid::slow_endpoint,
    ] {
        row(grid).iter().for_each(|figure| println!("{figure}"));
    }
    println!();
}

fn budgets() -> Result<(), BoxError> {
    println!(
        "| Load | {} |\n|---|---|---|---|---|",
        CLIENTS.map(|(_, name, _)| name).join(" | ")
    );
    for (load, name) in LOADS {
        let figures = CLIENTS.map(|(client, ..)| simulate(client, load));
        let cell = |figures: &Figures| match load {
            Load::SlowTail => format!("p99 {:?}, {:.3}", figures.p99, figures.requests_per_call),
            _ => cell(figures),
        };
        println!("| {name} | {} |", figures.each_ref().map(cell).join(" | "));
        if load == Load::Outage(60) {
            let title = "Requests a second at the upstream, for 1,000 calls a second and a 60 s outage (shaded)";
            let chart = Chart {
                title,
                shown: 0..100_000,
                shaded: load.measured(),
                top: 5_000,
            };
            let series = CLIENTS.iter().zip(&figures);
            let series =
                series.map(|((_, name, colour), figures)| (*name, *colour, &figures.requests[..]));
            save("load.svg", chart.draw(&series.collect::<Vec<_>>())?)?;
        }
    }
    Ok(())
}

fn replicas() {
    println!(
        "\n| One of three | GET | POST without a key | p99 | Traffic again after |\n|---|---|---|---|---|"
    );
    for (fault, name) in FAULTS {
        let load = Load::Replica(fault);
        let [get, post] = [Method::GET, Method::POST]
            .map(|method| simulate_method(Client::Endpoints, load, &method));
        let back = |figures: &Figures| {
            let mut times = figures.requests_to_faulty.iter();
            times.find_map(|time| time.checked_sub(load.measured().end))
        };
        let back = back(&get)
            .zip(back(&post))
            .map_or(f64::INFINITY, |(get, post)| get.max(post) as f64 / 1e3);
        println!(
            "| {name} | {} | {} | {:?} | {back:.1} s |",
            cell(&get),
            cell(&post),
            get.p99.max(post.p99)
        );
    }
}

fn breaker() -> Result<(), BoxError> {
    println!(
        "\n| Load | GET | with the breaker | POST without a key | with the breaker |\n|---|---|---|---|---|"
    );
    for (load, name) in OUTAGES {
        let [gets, posts] = [Method::GET, Method::POST].map(|method| {
            [Client::Ours, Client::Breaker].map(|client| simulate_method(client, load, &method))
        });
        let cells: Vec<_> = gets.iter().chain(&posts).map(cell).collect();
        println!("| {name} | {} |", cells.join(" | "));
        if load == Load::Outage(1) {
            let title = "A blip of 1 s (shaded) at 1,000 calls a second: requests at the upstream and failed calls, each second";
            let chart = Chart {
                title,
                shown: 28_000..38_000,
                shaded: load.measured(),
                top: 4_000,
            };
            let series = [
                ("GET requests, no breaker", "#e69f00", &gets[0].requests[..]),
                ("GET requests, breaker", "#0072b2", &gets[1].requests),
                ("failed POSTs, no breaker", "#d55e00", &posts[0].failures),
                ("failed POSTs, breaker", "#009e73", &posts[1].failures),
            ];
            save("blip.svg", chart.draw(&series)?)?;
        }
    }
    Ok(())
}

fn cell(figures: &Figures) -> String {
    format!(
        "{:.2}%, {:.3}",
        figures.success * 100.0,
        figures.requests_per_call
    )
}

fn save(name: &str, svg: String) -> std::io::Result<()> {
    std::fs::write(
        format!("{}/../../docs/{name}", env!("CARGO_MANIFEST_DIR")),
        svg,
    )
}
