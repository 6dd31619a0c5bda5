//! Each layer runs each step exactly once, or the step is given up.

use ferromamba::mixer::{Batcher, Row};
use ferromamba::{DType, Error, Result, Stream, Tensor};

use super::stack::{Stack, ids};
use crate::support::assert_invalid;

struct Layers<'a> {
    stack: &'a Stack,
    x: Tensor,
    out: Tensor,
}

impl<'a> Layers<'a> {
    fn new(stack: &'a Stack, tokens: &[u32]) -> Self {
        let [x, out] = [(); 2].map(|()| stack.embed(tokens).upload(&stack.stream).unwrap());
        Self { stack, x, out }
    }

    fn launch_as(
        &mut self,
        batcher: &mut Batcher,
        [mixer, layer]: [usize; 2],
        stream: &Stream,
    ) -> Result<()> {
        self.stack.mixers[mixer]
            .plan(self.x.view(), self.out.view_mut(), batcher, layer, stream)?
            .launch()
    }

    fn launch(&mut self, batcher: &mut Batcher, layers: &[usize]) -> Result<()> {
        layers.iter().try_for_each(|&layer| self.launch_as(batcher, [layer; 2], &self.stack.stream))
    }
}

#[track_caller]
fn assert_out_of_order(result: Result<()>, reason: &str) {
    let error = result.unwrap_err();
    assert!(
        matches!(error, Error::OutOfOrder { .. }) && error.to_string().contains(reason),
        "{error}"
    );
}

#[test]
fn a_step_that_did_not_run_cannot_finish_and_leaves_no_block() {
    let stack = Stack::small();
    let (mut batcher, text) = (stack.batcher(2, DType::F32), ids(0..9));
    let earlier = batcher.admit(&[]).unwrap();
    stack.step(&mut batcher, &[(earlier, &ids(50..58), 0, 0)]);
    batcher.release(earlier).unwrap();

    for launched in [&[][..], &[0], &[1]] {
        let request = batcher.admit(&text).unwrap();
        assert!(batcher.tokens(request).unwrap().is_empty());
        _ = batcher.begin(&[Row::new(request, &text[..8])], None).unwrap();
        Layers::new(&stack, &text[..8]).launch(&mut batcher, launched).unwrap();
        assert_out_of_order(batcher.finish(&[0]), "has not run it");
        assert_eq!(batcher.abort().unwrap(), vec![request; launched.len()]);
        if launched.is_empty() {
            stack.step(&mut batcher, &[(request, &text[..3], 0, 0)]);
        } else {
            assert_invalid(batcher.begin(&[Row::new(request, &[1])], None), "request", "aborted");
            assert!(batcher.cache().export(&stack.stream, &[request.slot()]).is_err());
        }
        batcher.release(request).unwrap();
        assert_eq!(batcher.cache().available(), 2);
    }
}

#[test]
fn a_layer_runs_once_in_its_own_place_on_the_batchers_stream() {
    let (stack, other) = (Stack::small(), Stack::small());
    let (mut batcher, mut layers) = (stack.batcher(1, DType::F32), Layers::new(&stack, &[1, 2]));
    let request = batcher.admit(&[]).unwrap();
    _ = batcher.begin(&[Row::new(request, &[1, 2])], None).unwrap();
    assert_invalid(layers.launch_as(&mut batcher, [1, 0], &stack.stream), "layer", "stack, 1");
    let second = Stream::new(stack.stream.device()).unwrap();
    assert_invalid(layers.launch_as(&mut batcher, [0, 0], &second), "stream", "the batcher's");
    let stranger = Layers::new(&other, &[1, 2]).launch_as(&mut batcher, [0, 0], &stack.stream);
    assert_invalid(stranger, "batcher", "this mixer");
    layers.launch(&mut batcher, &[0]).unwrap();
    assert_out_of_order(layers.launch(&mut batcher, &[0]), "layer 0 has already run");
    layers.launch(&mut batcher, &[1]).unwrap();
    batcher.finish(&[0]).unwrap();
}

#[test]
fn a_graph_runs_once_in_each_step_of_its_shape() {
    let stack = Stack::small();
    let (mut batcher, mut layers) = (stack.batcher(1, DType::F32), Layers::new(&stack, &[1]));
    let request = batcher.admit(&[]).unwrap();
    stack.step(&mut batcher, &[(request, &[7], 0, 0)]);
    _ = batcher.begin(&[Row::new(request, &[1])], None).unwrap();
    let [graph, doubled] = [&[0, 1][..], &[0, 1, 1]]
        .map(|all| stack.stream.capture(|| layers.launch(&mut batcher, all)).unwrap());
    assert_out_of_order(batcher.finish(&[0]), "has not run it");
    assert_out_of_order(doubled.replay(), "layer 1 has already run");
    graph.replay().unwrap();
    assert_out_of_order(graph.replay(), "already run");
    batcher.finish(&[0]).unwrap();
    assert_out_of_order(graph.replay(), "no step in progress");
    _ = batcher.begin(&[Row::new(request, &[1, 2])], None).unwrap();
    assert_out_of_order(graph.replay(), "but the step is");
}

#[test]
#[cfg_attr(not(feature = "gpu"), ignore = "needs a GPU")]
fn the_runs_of_a_graph_that_the_caller_captured_are_counted_too() {
    let (owner, mut stack) = (crate::support::stream(), Stack::small());
    // SAFETY: the stream is the device's. It outlives the borrower, which outlives the graph.
    stack.stream = unsafe { Stream::from_raw(owner.device(), owner.as_raw()) }.unwrap();
    let (mut batcher, mut layers) = (stack.batcher(1, DType::F32), Layers::new(&stack, &[1]));
    let request = batcher.admit(&[]).unwrap();
    stack.step(&mut batcher, &[(request, &[7], 0, 0)]);
    _ = batcher.begin(&[Row::new(request, &[1])], None).unwrap();
    let graph = owner.capture(|| layers.launch(&mut batcher, &[0, 1])).unwrap();
    assert_out_of_order(batcher.finish(&[0]), "exactly once");
    graph.replay().unwrap();
    batcher.finish(&[0]).unwrap();
    _ = batcher.begin(&[Row::new(request, &[1])], None).unwrap();
    (0..2).for_each(|_| graph.replay().unwrap());
    assert_out_of_order(batcher.finish(&[0]), "exactly once");
    assert_eq!(batcher.abort().unwrap(), [request]);
}
