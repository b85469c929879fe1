//! What the backing is known to hold. Errors stop here: above, they only ever mean "unsure".
//!
//! A shared filesystem gives `ENOENT` and `ESTALE` for names that are there, and errors for changes that
//! it has made. So every fact rests on a call that succeeded, and an errno only suggests which to try.

mod op;
mod states;

use std::collections::BTreeSet;
use std::rc::Rc;

use bytes::Bytes;
use rustix::io::Errno;

pub use self::op::{Anchor, Op, Output, Stat};
pub use self::states::Swap;
use crate::error::Kind;
use crate::format::layout::Name;
use crate::{Error, Result};

/// How often a call is made for a name that its directory lists. It may have been made anew each time.
const TRIES: u32 = 4;

pub type Names = Rc<BTreeSet<String>>;

/// Whatever carries operations out: the backing itself, or a rank's driver.
pub trait Disk {
    fn perform(&self, op: Op) -> impl Future<Output = Result<Output>>;

    /// A listing that began after this call. One may serve many callers.
    fn roll(&self, dir: &Name) -> impl Future<Output = Result<Names>> {
        async {
            Ok(Rc::new(self.perform(Op::List(dir.clone())).await?.names().into_iter().collect()))
        }
    }
}

/// An answer that can be acted on. Its third value is the `Err` of the call that gives it.
#[derive(Debug)]
pub enum Known<T> {
    Yes(T),
    No(Proof),
}

/// That something is gone, by the word of a call that succeeded. Only this module makes one.
#[derive(Clone, Copy, Debug)]
pub struct Proof(());

impl Proof {
    /// For the proof that a user's file has lost its last name.
    pub(crate) fn nameless(self) -> Error {
        Error::new(Errno::NOENT, "the file has no name left").of_kind(Kind::Nameless)
    }
}

impl<T> Known<T> {
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Known<U> {
        match self {
            Self::Yes(found) => Known::Yes(change(found)),
            Self::No(proof) => Known::No(proof),
        }
    }

    pub fn found(self) -> Option<T> {
        if let Self::Yes(found) = self { Some(found) } else { None }
    }

    /// For what a frame or a head refers to, which must be there.
    pub fn required(self, name: &Name) -> Result<T> {
        self.found().ok_or_else(|| Error::damaged(format!("{name} is missing")))
    }
}

pub struct Store<'a, D>(pub &'a D);

impl<D: Disk> Store<'_, D> {
    pub async fn run(&self, op: Op) -> Result<()> {
        self.0.perform(op).await.map(drop)
    }

    /// Performs an operation that needs `name`.
    pub async fn on(&self, name: &Name, op: Op) -> Result<Known<Output>> {
        self.unless_absent(name, async || self.0.perform(op.clone()).await).await
    }

    /// Gives `No` if `attempt` misses `name`, and a listing confirms that it is gone.
    pub async fn unless_absent<T>(
        &self,
        name: &Name,
        attempt: impl AsyncFn() -> Result<T>,
    ) -> Result<Known<T>> {
        let mut tries = 1..TRIES;
        loop {
            match attempt().await {
                Err(error) if error.is_missing() => match self.absence(name).await {
                    Ok(Some(proof)) => return Ok(Known::No(proof)),
                    // NFS 3 goes on missing a name that was made in the tick in which it looked.
                    Ok(None) if tries.next().is_some() => {
                        _ = self.run(Op::Touch(name.split().0)).await
                    }
                    _ => return Err(error.unproven()),
                },
                outcome => return outcome.map(Known::Yes),
            }
        }
    }

    /// Lists the nearest directory above `name` that can be listed.
    async fn absence(&self, name: &Name) -> Result<Option<Proof>> {
        let mut name = name.clone();
        loop {
            let (dir, leaf) = name.split();
            match self.0.roll(&dir).await {
                Ok(names) => return Ok((!names.contains(leaf)).then_some(Proof(()))),
                Err(error) if error.is_missing() && dir != Name::root() => name = dir,
                Err(error) => return Err(error),
            }
        }
    }

    pub async fn list(&self, name: &Name) -> Result<Known<Vec<String>>> {
        Ok(self.on(name, Op::List(name.clone())).await?.map(Output::names))
    }

    /// As [`Store::list`], for a name that is usually missing from a large directory. Two lookups must
    /// miss it, with one of that directory between them, which is no proof to destroy anything by.
    pub async fn peek(&self, name: &Name) -> Result<Option<Vec<String>>> {
        let misses = |error: &Error| error.errno() == Errno::NOENT;
        let missed_again = match self.0.perform(Op::List(name.clone())).await {
            Ok(output) => return Ok(Some(output.names())),
            Err(error) => {
                misses(&error)
                    && self.run(Op::Lookup(name.split().0)).await.is_ok()
                    && self.run(Op::Lookup(name.clone())).await.is_err_and(|error| misses(&error))
            }
        };
        Ok(if missed_again { None } else { self.list(name).await?.found() })
    }

    pub async fn stat(&self, name: &Name) -> Result<Known<Stat>> {
        Ok(self.on(name, Op::Stat(name.clone())).await?.map(Output::stat))
    }

    pub async fn read(&self, name: &Name, offset: u64, len: usize) -> Result<Known<Bytes>> {
        Ok(self.on(name, Op::Read { name: name.clone(), offset, len }).await?.map(Output::bytes))
    }

    /// Succeeds if the name is gone, whoever removed it.
    pub async fn unlink(&self, name: &Name) -> Result<()> {
        self.on(name, Op::Unlink(name.clone())).await.map(drop)
    }

    /// Succeeds if `to` is there, whoever made it. Gives `No` if `from` is gone.
    pub async fn link(&self, from: &Name, to: &Name) -> Result<Known<()>> {
        match self.on(from, Op::Link { from: from.clone(), to: to.clone() }).await {
            Err(_) if self.run(Op::Lookup(to.clone())).await.is_ok() => Ok(Known::Yes(())),
            linked => Ok(linked?.map(drop)),
        }
    }

    /// Links a user's file to `to`. Gives `No` if it has lost its last name, and so can get no other.
    pub async fn pin(&self, anchor: &Anchor, to: &Name) -> Result<Known<Stat>> {
        let linked = self.run(Op::Pin { anchor: anchor.clone(), to: to.clone() }).await;
        let pinned = self.0.perform(Op::Stat(to.clone())).await;
        match (linked, pinned) {
            (_, Ok(output)) => Ok(Known::Yes(output.stat())),
            (Ok(()), Err(error)) => Err(error),
            (Err(error), _) => {
                match self.0.perform(Op::StatOpen(anchor.clone())).await?.stat().links {
                    0 => Ok(Known::No(Proof(()))),
                    _ => Err(error),
                }
            }
        }
    }
}
