//! Clusters of real mounts, and checked records, for the tests and the benchmarks.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `PLAIT_TEST_BIN_DIR` | where `plait` is, if not beside the running program |
//! | `PLAIT_TEST_BACKINGS` | views of one shared directory through different clients, with `:` between |
//! | `PLAIT_TEST_PATIENCE` | multiplies every deadline, for slow machines |
//! | `PLAIT_MODEL_SEEDS` | how many random histories are compared with the model |
//! | `PLAIT_TEST_SEED`, `PLAIT_TEST_FAULTS` | the seed and the number of the random kills and suspensions |
//!
//! Internal to plaitfs, with no stable API. Other programs use `plaitfs-client`.

pub mod bypass;
mod cluster;
pub mod hosts;
pub mod mounts;
mod privilege;
pub mod programs;
mod rank;
pub mod records;
pub mod status;
pub mod view;
mod wait;

pub use cluster::{Builder, Cluster};
pub use privilege::{Account, as_root};
pub use programs::{Outcome, Run};
pub use rank::Rank;
pub use wait::{patience, wait_until, wait_within};
