//! A model's gradients on a device: their tiles, and the launches that average them.

use std::ops::Range;

use super::buffer::Span;
use super::communicator::Operation;
use super::device::{Bound, Memory};
use super::kernels::{ABSENT, Bucket, LANES, MOST_WORDS, TILE, Tile, Total, Words};
use super::reduction::{Queue, Reduction, Target};
use crate::element::{DType, ReduceOp};
use crate::error::Result;

/// The elements that go in one launch, unless a tensor or a bucket has more. This bounds the
/// wire's memory, and is enough for launches and NCCL's latency not to show.
const BATCH: u64 = 1 << 25;

/// How gradients become the wire and back.
#[derive(Clone, Copy)]
pub(crate) struct Packing {
    pub(crate) gradient: DType,
    pub(crate) ranged: bool,
    pub(crate) before: f32,
    pub(crate) after: f32,
}

/// Where a tensor begins.
#[derive(Clone, Copy, Default)]
struct Start {
    tile: usize,
    wire: u64,
}

pub(crate) struct DeviceBuckets {
    wire_type: DType,
    lengths: Vec<usize>,
    /// For each tensor, and then for the end.
    starts: Vec<Start>,
    /// Runs of tensors that each fit the wire, and together make the model.
    batches: Vec<Range<usize>>,
    /// What each tensor's address is now, and what the device was last told.
    addresses: Vec<u64>,
    stored: Vec<u64>,
    memory: Tables,
}

struct Tables {
    tiles: Memory,
    addresses: Memory,
    ranges: Memory,
    squares: Memory,
    wire: Memory,
    /// On the host.
    total: Memory,
}

impl DeviceBuckets {
    /// Allocates all that steps need. Each of `buckets` can then be averaged on its own.
    pub(crate) fn new(
        queue: &Queue<'_>,
        lengths: &[usize],
        buckets: &[Range<usize>],
        wire_type: DType,
    ) -> Result<Self> {
        let mut starts = vec![Start::default()];
        for (tensor, len) in lengths.iter().enumerate() {
            let Start { tile, wire } = starts[tensor];
            starts.push(Start {
                tile: tile + len.div_ceil(TILE),
                wire: wire + len.next_multiple_of(LANES) as u64,
            });
        }
        let on_wire =
            |tensors: &Range<usize>| starts[tensors.end].wire - starts[tensors.start].wire;
        let mut batches = Vec::<Range<usize>>::new();
        for tensor in 0..lengths.len() {
            match batches.last_mut() {
                Some(batch) if on_wire(&(batch.start..tensor + 1)) <= BATCH => batch.end += 1,
                _ => batches.push(tensor..tensor + 1),
            }
        }
        let widest = batches.iter().chain(buckets).map(on_wire).max().unwrap_or(0) as usize;

        let (device, tiles) = (queue.device, starts[lengths.len()].tile);
        let memory = Tables {
            wire: device.allocate(widest * wire_type.size())?,
            tiles: device.allocate(tiles * size_of::<Tile>())?,
            addresses: device.allocate(lengths.len() * size_of::<u64>())?,
            ranges: device.allocate(lengths.len() * size_of::<u32>())?,
            squares: device.allocate(tiles * size_of::<f64>())?,
            total: device.allocate_on_host(size_of::<f64>())?,
        };
        let tiles = lengths.iter().zip(&starts).enumerate().flat_map(|(tensor, (&len, first))| {
            (0..len).step_by(TILE).map(move |start| Tile {
                start: start as u64,
                wire_start: first.wire + start as u64,
                count: TILE.min(len - start) as u32,
                tensor: tensor as u32,
            })
        });
        device.upload(
            memory.tiles.span,
            bytemuck::cast_slice(&tiles.collect::<Vec<_>>()),
            queue.stream,
        )?;
        let (addresses, stored) = (vec![ABSENT; lengths.len()], vec![0; lengths.len()]);
        Ok(Self {
            wire_type,
            lengths: lengths.to_vec(),
            starts,
            batches,
            addresses,
            stored,
            memory,
        })
    }

    /// Says where a tensor's gradient is. Every tensor of a launch must have been placed for it.
    pub(crate) fn place(&mut self, tensor: usize, gradient: Span, dtype: DType, present: bool) {
        let address = gradient.slice(0, self.lengths[tensor] * dtype.size()).address;
        self.addresses[tensor] = if present { address } else { address | ABSENT };
    }

    pub(crate) fn average_all(&mut self, queue: &mut Queue<'_>, packing: Packing) -> Result<()> {
        (0..self.batches.len())
            .try_for_each(|batch| self.average(queue, self.batches[batch].clone(), packing))
    }

    /// Averages one bucket or batch. They share the wire, so each must follow the last.
    pub(crate) fn average(
        &mut self,
        queue: &mut Queue<'_>,
        tensors: Range<usize>,
        packing: Packing,
    ) -> Result<()> {
        let (first, end) = (self.starts[tensors.start], self.starts[tensors.end]);
        let (device, stream, tiles) = (queue.device, queue.stream, end.tile - first.tile);
        if tiles == 0 {
            return Ok(());
        }
        self.store_addresses(queue, tensors.clone())?;
        let (kernels, memory) = (device.kernels(), &self.memory);
        let wire =
            memory.wire.span.slice(0, (end.wire - first.wire) as usize * self.wire_type.size());
        let bucket = Bucket {
            tiles: part::<Tile>(&memory.tiles, first.tile..end.tile).address,
            addresses: memory.addresses.span.address,
            ranges: if packing.ranged { memory.ranges.span.address } else { 0 },
            wire: wire.address,
            wire_start: first.wire,
            squares: part::<f64>(&memory.squares, first.tile..end.tile).address,
            factor: packing.before,
        };
        // SAFETY: the tiles lie within the tables, the wire, and the gradients that were placed.
        let launch = |kernel, bucket| unsafe { device.launch(kernel, tiles, bucket, stream) };
        let all_reduce = |span, dtype, op| {
            [Operation::Reduce(Reduction { from: span, to: span, dtype, op, target: Target::All })]
        };

        if packing.ranged {
            let ranges = part::<u32>(&memory.ranges, tensors);
            device.zero(ranges, stream)?;
            launch(kernels.measure(packing.gradient), bucket)?;
            queue.run(&all_reduce(ranges, DType::U32, ReduceOp::Max))?;
        }
        launch(kernels.pack(packing.gradient, self.wire_type), bucket)?;
        // Scaling in f32 and then summing is more exact than NCCL's Avg, and can use its fast paths.
        queue.run(&all_reduce(wire, self.wire_type, ReduceOp::Sum))?;
        let unpack = kernels.unpack(packing.gradient, self.wire_type);
        Ok(launch(unpack, Bucket { factor: packing.after, ..bucket })?)
    }

    /// Gradients seldom move, so in most steps this launches nothing.
    fn store_addresses(&mut self, queue: &Queue<'_>, tensors: Range<usize>) -> Result<()> {
        for start in tensors.clone().step_by(MOST_WORDS) {
            let run = start..tensors.end.min(start + MOST_WORDS);
            let (now, stored) = (&self.addresses[run.clone()], &mut self.stored[run.clone()]);
            if now != stored {
                let to = part::<u64>(&self.memory.addresses, run).address;
                let mut words = Words { to, count: now.len() as u64, words: [0; MOST_WORDS] };
                words.words[..now.len()].copy_from_slice(now);
                // SAFETY: it writes `run` of the table.
                unsafe {
                    queue.device.launch(&queue.device.kernels().store, 1, words, queue.stream)
                }?;
                stored.copy_from_slice(now);
            }
        }
        Ok(())
    }

    /// Adds up the squares of the whole model, once every tensor has been averaged.
    pub(crate) fn add_squares(&self, queue: &Queue<'_>) -> Result<()> {
        let Tables { squares, total, .. } = &self.memory;
        let count = (squares.span.bytes / size_of::<f64>()) as u64;
        let sum = Total { values: squares.span.address, count, total: total.span.address };
        // SAFETY: it reads one table and writes one double.
        Ok(unsafe { queue.device.launch(&queue.device.kernels().total, 1, sum, queue.stream) }?)
    }

    /// The sum that [`Self::add_squares`] made, once the stream has passed it.
    pub(crate) fn squares(&self, _alive: &Bound<'_>) -> f64 {
        // SAFETY: this is host memory, which stays allocated while the device is bound.
        unsafe { (self.memory.total.span.address as *const f64).read_volatile() }
    }
}

fn part<T>(table: &Memory, entries: Range<usize>) -> Span {
    table.span.slice(entries.start * size_of::<T>(), entries.len() * size_of::<T>())
}
