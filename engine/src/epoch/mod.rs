//! The decisions that make an epoch, as pure functions: no operation, message or clock is used here.

mod check;
mod divide;
mod interleave;
mod packed;
mod proposed;
mod recovery;
mod summary;
#[cfg(test)]
mod tests;

pub use self::check::check;
pub use self::divide::{Division, Range, Source, Window, divide};
pub use self::interleave::{Layout, Slice, interleave};
pub use self::packed::{Packed, Packer};
pub use self::proposed::{Heard, Progress, Proposed, Rows, Share};
pub use self::recovery::{Step, Writers, recover};
pub use self::summary::{Fetched, Input, Limits, Standing, Summary, digest};
