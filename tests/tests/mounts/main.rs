//! Tests on real mounts. They are one program, because linking takes longer than most of them.

mod bad_input;
mod command;
mod everyday;
mod inspect;
mod main_job;
mod membership;
mod mpi;
mod unprivileged;
