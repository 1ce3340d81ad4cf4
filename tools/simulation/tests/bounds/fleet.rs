//! A fleet meets its targets.

use simulation::fleet::load::Load;
use simulation::fleet::{ROWS, refused_without_a_limit};
use simulation::pacing::server::Says;

/// Other sizes and another seed than the benchmark's. The largest fleet runs every third cell.
#[test]
fn a_fleet_keeps_to_its_limit_and_uses_it() {
    for row in ROWS {
        for (members, step) in [(3, 1), (20, 1), (128, 3)] {
            let cells = row.cells(members, 7).into_iter().step_by(step);
            for worst in row.worst(cells.collect()) {
                assert!(worst.holds(), "{worst} in {:?}", worst.cell);
            }
        }
    }
}

#[test]
fn members_share_what_the_server_says_remains() {
    let refused = |has_fleet| {
        let load = Load {
            has_fleet,
            ..Load::new(16, 7)
        };
        refused_without_a_limit(load, [Says::OpenAi, Says::GitHub])
    };
    let (together, apart) = (refused(true), refused(false));
    assert!(together <= 1.0 && apart > 5.0, "{together}% and {apart}%");
}
