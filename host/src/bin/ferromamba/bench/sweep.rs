//! Products that nothing was tuned for: real models' projections and their shards, at any number of tokens.

use ferromamba::DType;
use ferromamba::harness::Random;

const SHAPES: usize = 64;
/// Half of the shapes have their tokens in each of these, evenly in the logarithm.
const TOKENS: [[f32; 2]; 2] = [[3.0, 128.0], [129.0, 6000.0]];

/// N and K of a model's pairs of projections. Tensor parallelism cuts the first's N, and the second's K.
const PAIRS: [[[usize; 2]; 2]; 17] = [
    // Qwen3-30B-A3B and Qwen3-32B: attention, and an expert or the MLP.
    [[5120, 2048], [2048, 4096]],
    [[1536, 2048], [2048, 768]],
    [[10240, 5120], [5120, 8192]],
    [[51200, 5120], [5120, 25600]],
    // DeepSeek-V3: attention, the MLP and an expert.
    [[24576, 1536], [7168, 16384]],
    [[36864, 7168], [7168, 18432]],
    [[4096, 7168], [7168, 2048]],
    // Llama-3.1-70B.
    [[10240, 8192], [8192, 8192]],
    [[57344, 8192], [8192, 28672]],
    // The mixers of Granite-4.0-H-Tiny and Codestral Mamba.
    [[6448, 1536], [1536, 3072]],
    [[18560, 4096], [4096, 8192]],
    // Nemotron-3-Nano, Nemotron-Nano-9B-v2 and Nemotron-H-56B: the mixer, and the shared expert or the MLP.
    [[10304, 2688], [2688, 4096]],
    [[3712, 2688], [2688, 3712]],
    [[22656, 4480], [4480, 10240]],
    [[15680, 4480], [4480, 15680]],
    [[37120, 8192], [8192, 16384]],
    [[32768, 8192], [8192, 32768]],
];

/// Different shapes as M, N and K, in order, that the peers can take too.
pub fn shapes(seed: u64) -> Vec<[usize; 3]> {
    let (mut random, mut shapes) = (Random::new(seed), Vec::new());
    while shapes.len() < SHAPES {
        let draws = random.uniform(DType::F32, &[4], |draw| draw);
        let pick = |draw: usize, count: usize| (draws.get(draw) * count as f32) as usize % count;
        let (side, [least, most]) = (pick(0, 2), TOKENS[shapes.len() % 2]);
        let (mut widths, ranks) = (PAIRS[pick(1, PAIRS.len())][side], 1 << pick(2, 4));
        let is_even = widths[side].is_multiple_of(ranks);
        widths[side] /= ranks;
        let shape @ [m, n, k] =
            [(least * (most / least).powf(draws.get(3))) as usize, widths[0], widths[1]];
        let suits_peers = n.is_multiple_of(16) && k.is_multiple_of(128);
        if is_even && suits_peers && !m.is_power_of_two() && !shapes.contains(&shape) {
            shapes.push(shape);
        }
    }
    shapes.sort();
    shapes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_seed_has_its_own_shapes_of_few_tokens_and_of_many() {
        let [first, again, second] = [0, 0, 1].map(shapes);
        assert!(first == again && first.iter().filter(|shape| second.contains(shape)).count() < 3);
        assert_eq!(first.iter().filter(|shape| shape[0] <= 128).count(), SHAPES / 2);
    }
}
