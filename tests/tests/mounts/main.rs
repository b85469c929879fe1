//! Tests on real mounts. They are one program, because linking takes longer than most of them.

mod api;
mod bad_input;
mod bypass;
mod collective;
mod command;
mod everyday;
mod groups;
mod inspect;
mod jobs;
mod locks;
mod main_job;
mod membership;
mod model;
mod mpi;
mod nesting;
mod offsets;
mod ordered;
mod posix;
mod records;
mod semantics;
mod site_wide;
mod sizes;
mod statistics;
mod take;
mod unprivileged;
