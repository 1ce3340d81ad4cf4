//! Processes that share a quota through a store, and the targets for them.

pub mod figures;
pub mod load;
pub mod store;

use std::fmt;

use self::figures::*;
use self::load::{Load, Trouble};
use self::store::Fault;
use crate::pacing::server::Quota::{self, Bucket, Window};
use crate::pacing::server::Says;

pub const MEMBERS: [usize; 3] = [2, 16, 256];

/// Some loads, and what must hold in each of them.
pub struct Row {
    pub name: &'static str,
    /// They are variants of the plain load that it is given.
    cells: fn(Load) -> Vec<Load>,
    targets: &'static [Target],
}

#[derive(Clone, Copy)]
pub struct Target {
    name: &'static str,
    figure: Figure,
    bound: Bound,
}

#[derive(Clone, Copy)]
enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

/// The worst figure of a row's cells.
pub struct Worst {
    target: Target,
    value: f64,
    pub cell: Load,
}

const fn at_most(name: &'static str, figure: Figure, most: f64) -> Target {
    Target {
        name,
        figure,
        bound: Bound::AtMost(most),
    }
}

const NO_FAILURE: Target = at_most("calls that fail", failures, 0.0);
const USED: Target = Target {
    name: "% of the limit used",
    figure: used,
    bound: Bound::AtLeast(95.0),
};

/// With the calls of all members together.
const QUOTAS: [(Quota, usize); 3] = [
    (Bucket(50.0, 50.0), 5_120),
    (Window(500.0, 60.0), 2_560),
    (Bucket(1_000.0, 1_000.0), 25_600),
];

pub const ROWS: [Row; 7] = [
    Row {
        name: "a stated limit; the work is even, or nearly all on one",
        cells: |load| {
            [
                stated(load),
                stated(Load {
                    is_uneven: true,
                    ..load
                }),
            ]
            .concat()
        },
        targets: &[
            NO_FAILURE,
            at_most(
                "% of the limit in the fullest period, as sent",
                fullest_as_sent,
                100.0,
            ),
            at_most("the same at the server", fullest_at_server, 105.0),
            USED,
            at_most("commands of a member in a second", commands_a_second, 10.0),
            at_most("commands while it is idle", idle_commands, 0.0),
        ],
    },
    Row {
        name: "the same, and the server says what remains",
        cells: |load| servers(load, [Says::OpenAi, Says::GitHub]),
        targets: &[NO_FAILURE, at_most("% refused", refused, 1.0)],
    },
    Row {
        name: "the same, and it is silent",
        cells: |load| servers(load, [Says::Nothing, Says::RetryAfter]),
        targets: &[NO_FAILURE, at_most("% refused", refused, 6.0)],
    },
    Row {
        name: "members with equal work",
        cells: stated,
        targets: &[at_most(
            "the slowest one's time over the fastest one's",
            spread,
            1.25,
        )],
    },
    Row {
        name: "the store is killed or hangs for 30 s, or is emptied; a member is killed",
        cells: |load| {
            let faults = [
                (Fault::Killed, 30.0),
                (Fault::Hangs, 30.0),
                (Fault::Killed, 0.0),
            ];
            let troubles = faults.map(|(fault, length)| Trouble::Store(fault, length));
            let with = |trouble| Load {
                trouble: Some(trouble),
                ..load
            };
            troubles
                .into_iter()
                .chain([Trouble::MemberKilled])
                .map(with)
                .collect()
        },
        targets: &[
            NO_FAILURE,
            at_most(
                "seconds that a member stalls, beyond the gap between its turns",
                stall,
                1.0,
            ),
            at_most(
                "% of the limit in the fullest 10 s",
                fullest_ten_seconds,
                120.0,
            ),
        ],
    },
    Row {
        name: "a call of high priority beside a batch, without a fleet",
        cells: |load| {
            interactive(
                Load {
                    members: 1,
                    has_fleet: false,
                    ..load
                },
                0,
            )
        },
        targets: &[at_most("turns that go to others first", turns_waited, 1.0)],
    },
    Row {
        name: "the same in a fleet, on a busy member or an idle one",
        cells: |load| [interactive(load, 0), interactive(load, load.members)].concat(),
        // A lease is asked for at the next command, and lies behind another that starts within the horizon.
        targets: &[at_most(
            "seconds that it waits, beyond one turn",
            interactive_wait,
            0.55,
        )],
    },
];

/// The batches come at once or from a few workers, and with or without costs.
fn stated(load: Load) -> Vec<Load> {
    let mut cells = Vec::from(QUOTAS.map(|(quota, calls)| Load {
        quota,
        calls,
        ..load
    }));
    let busy = if load.is_uneven { 1 } else { load.members };
    cells.push(Load {
        workers: Some(32_usize.div_ceil(busy)),
        ..load
    });
    cells.push(Load {
        has_costs: true,
        quota: Window(500.0, 10.0),
        ..load
    });
    cells
}

fn servers(load: Load, says: [Says; 2]) -> Vec<Load> {
    let servers = [Bucket(50.0, 50.0), Window(500.0, 10.0)]
        .into_iter()
        .zip(says);
    let both = |(quota, says)| {
        [false, true].map(|is_uneven| Load {
            quota,
            says,
            is_uneven,
            ..load
        })
    };
    servers.flat_map(both).collect()
}

fn interactive(load: Load, member: usize) -> Vec<Load> {
    let with = |(quota, calls)| Load {
        quota,
        calls,
        interactive: Some(member),
        ..load
    };
    [(Bucket(50.0, 50.0), 2_560), (Window(60.0, 60.0), 256)]
        .map(with)
        .into()
}

/// The worst share refused where the members state no limit, and the server `says` this.
pub fn refused_without_a_limit(load: Load, says: [Says; 2]) -> f64 {
    let cells = servers(
        Load {
            is_stated: false,
            calls: 10_240,
            ..load
        },
        says,
    );
    cells
        .iter()
        .map(|cell| refused(cell, &cell.run()))
        .fold(0.0, f64::max)
}

impl Row {
    pub fn cells(&self, members: usize, seed: u64) -> Vec<Load> {
        (self.cells)(Load::new(members, seed))
    }

    /// One for each of its targets.
    pub fn worst(&self, cells: Vec<Load>) -> Vec<Worst> {
        let runs: Vec<_> = cells.into_iter().map(|cell| (cell, cell.run())).collect();
        let of = |&target: &Target| {
            let all = runs.iter().map(|(cell, run)| Worst {
                target,
                value: (target.figure)(cell, run),
                cell: *cell,
            });
            all.max_by(|a, b| a.excess().total_cmp(&b.excess()))
                .unwrap()
        };
        self.targets.iter().map(of).collect()
    }
}

impl Worst {
    pub fn holds(&self) -> bool {
        self.excess() <= 1e-9
    }

    fn excess(&self) -> f64 {
        match self.target.bound {
            Bound::AtMost(most) => self.value - most,
            Bound::AtLeast(least) => least - self.value,
        }
    }
}

impl fmt::Display for Worst {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Bound::AtMost(bound) | Bound::AtLeast(bound)) = self.target.bound;
        let remark = if self.holds() { "" } else { ", missed" };
        write!(
            f,
            "{} | {bound} | {:.2}{remark}",
            self.target.name, self.value
        )
    }
}
