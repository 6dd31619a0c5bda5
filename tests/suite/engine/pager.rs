//! An engine's own pool: each part at its own address and stride, among bytes that are not ours.

use std::ops::Range;

use ferromamba::cache::{CacheConfig, LayerMut, Part};
use ferromamba::harness::{HostTensor, Random};
use ferromamba::{DType, Stream, Tensor, ViewMut};

use crate::support::download;

#[derive(Clone, Copy, Debug, Default)]
pub struct Arrangement {
    pub has_header: bool,
    pub is_conv_transposed: bool,
    /// Parts start on no more than their elements need.
    pub is_unaligned: bool,
}

impl Arrangement {
    pub const WITH_HEADER: Self =
        Self { has_header: true, is_conv_transposed: false, is_unaligned: false };
}

struct Placed {
    layer: usize,
    part: Part,
    dtype: DType,
    shape: Vec<usize>,
    strides: Vec<usize>,
    /// The first slot's.
    bytes: Range<usize>,
}

pub struct Pager {
    pub config: CacheConfig,
    stream: Stream,
    placed: Vec<Placed>,
    before: HostTensor,
    memory: Tensor,
}

impl Pager {
    /// Every byte starts as noise.
    pub fn new(stream: &Stream, config: CacheConfig, arrangement: Arrangement, seed: u64) -> Self {
        let (mut placed, mut end) = (Vec::new(), 0usize);
        for layer in 0..config.layers {
            for (part, dtype, shape) in config.parts().unwrap() {
                let size = dtype.size_bytes();
                let gap = if arrangement.is_unaligned { size } else { 16 } * (2 * placed.len() + 1);
                let mut strides: Vec<usize> =
                    (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
                let start = end.next_multiple_of(16) + gap;
                let bytes = start..start + strides[0] * size;
                strides[0] = (bytes.len().next_multiple_of(16) + gap) / size;
                if part == Part::Conv && arrangement.is_conv_transposed {
                    (strides[1], strides[2]) = (1, shape[1]);
                }
                end = start + shape[0] * strides[0] * size;
                if part != Part::Header || arrangement.has_header {
                    placed.push(Placed { layer, part, dtype, shape, strides, bytes });
                }
            }
        }
        let before = Random::new(seed).uniform(DType::U8, &[end], |u| 256.0 * u);
        Self {
            config,
            stream: stream.clone(),
            placed,
            memory: before.upload(stream).unwrap(),
            before,
        }
    }

    pub fn parts(&self, layer: usize) -> Vec<(Part, ViewMut<'_>)> {
        let view = |Placed { part, dtype, shape, strides, bytes, .. }: &Placed| {
            let address = self.memory.view().address() + bytes.start as u64;
            // SAFETY: the part is inside the memory, and dropping that waits for the stream.
            (*part, unsafe { ViewMut::from_raw(address, *dtype, shape, strides) }.unwrap())
        };
        self.placed.iter().filter(|placed| placed.layer == layer).map(view).collect()
    }

    pub fn layer(&self, index: usize) -> LayerMut<'_> {
        LayerMut::over(&self.config, index, self.parts(index)).unwrap()
    }

    /// Asserts that no byte has changed outside these slots' parts.
    #[track_caller]
    pub fn assert_only_wrote(&self, slots: &[usize]) {
        let mut now = download(&self.stream, &self.memory);
        assert!(now != self.before);
        for Placed { part, dtype, strides, bytes, .. } in &self.placed {
            for slot in if *part == Part::RoundingCounter { &[0] } else { slots } {
                let offset = slot * strides[0] * dtype.size_bytes();
                let own = bytes.start + offset..bytes.end + offset;
                now.bytes[own.clone()].copy_from_slice(&self.before.bytes[own]);
            }
        }
        assert_eq!(now.bytes.iter().zip(&self.before.bytes).position(|(a, b)| a != b), None);
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        _ = self.stream.synchronize();
    }
}
