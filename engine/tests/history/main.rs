//! Reading, verifying and exporting indexes that are built without any rank.

mod export;
mod reading;
mod sample;
mod verify;
