//! Asks the driver for operations on the backing, and gives each one's kind of output.

use std::time::Duration;

use bytes::Bytes;

use super::Core;
use crate::backing::{Op, Output, Stat};
use crate::format::layout::Name;
use crate::pointer::Store;
use crate::{Error, RankId, Result};

/// State that a frame names must be there.
pub fn missing_is_damage(error: Error) -> Error {
    if error.is_missing() { Error::damaged(error.to_string()) } else { error }
}

pub fn unless_missing(outcome: Result<()>) -> Result<()> {
    outcome.or_else(|error| if error.is_missing() { Ok(()) } else { Err(error) })
}

impl Store for Core {
    async fn perform(&self, op: Op) -> Result<Output> {
        self.runtime.perform(op).await
    }

    async fn jitter(&self, limit: Duration) -> Result<()> {
        self.runtime.jitter(limit).await;
        Ok(())
    }

    fn random(&self) -> u64 {
        self.runtime.random()
    }

    fn rank(&self) -> RankId {
        self.me
    }
}

impl Core {
    pub(super) async fn run(&self, op: Op) -> Result<()> {
        self.runtime.perform(op).await.map(drop)
    }

    pub(super) async fn stat(&self, name: Name) -> Result<Stat> {
        let Output::Stat(stat) = self.runtime.perform(Op::Stat(name)).await? else {
            unreachable!("see Op::Stat")
        };
        Ok(stat)
    }

    pub(super) async fn read(&self, name: Name, offset: u64, len: usize) -> Result<Bytes> {
        let output = self.runtime.perform(Op::Read { name, offset, len }).await?;
        let Output::Bytes(bytes) = output else { unreachable!("see Op::Read") };
        Ok(bytes)
    }
}
