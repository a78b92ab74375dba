//! What a trainer needs beyond collectives, written on [`Group`](crate::Group)'s public API alone.
//!
//! Votes, sections and collectives on serde values are methods of the group itself.

#[cfg(feature = "candle")]
pub mod candle;
mod control;
mod loss_scale;
mod metrics;
mod moments;
mod shard;
mod values;

pub use control::Per;
pub use loss_scale::LossScaler;
pub use metrics::Metrics;
pub use moments::Moments;
pub use shard::Shard;

#[cfg(doctest)]
#[doc = include_str!("../../docs/trainer.md")]
struct Guide;
