//! A take that succeeds has dropped no range.

use futures::future::join;
use rustix::io::Errno;

use super::tell;
use crate::sharing::take;
use crate::traps::When;
use crate::world::SECOND;

#[test]
fn a_take_fails_if_the_pointer_has_forgotten_whether_its_rename_was_made() {
    for (moves, succeeds) in [(7, true), (8, false)] {
        tell(async move |sim, mounts| {
            assert!(take(&mounts[0]).await);
            let caught = sim.trap(0, When::After, &["rename", "pointers/"]);
            let meanwhile = async {
                let caught = caught.await;
                for _ in 0..moves {
                    assert!(take(&mounts[1]).await);
                }
                sim.sleep(SECOND).await;
                caught.fail(sim, Errno::NOENT);
            };
            assert_eq!(join(take(&mounts[0]), meanwhile).await.0, succeeds);
            sim.world().audit_taken();
            Ok(())
        });
    }
}
