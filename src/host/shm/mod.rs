//! The transport within a node: a board for collectives, and pipes between pairs of ranks.

mod bell;
mod board;
mod cursors;
mod gate;
#[cfg(test)]
mod model;
mod pipe;
mod segment;
mod stores;
mod sync;

pub(crate) use board::{Board, LONGEST_BROADCAST_STEP};
pub(crate) use pipe::Pipes;
pub(crate) use segment::Segment;
