//! Which layers have run the step in progress. Each must, exactly once.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use ferromamba_kernels::entry::COUNT;

use super::StepShape;
use crate::runtime::driver::Launch;
use crate::runtime::lock;
use crate::runtime::plan::Planner;
use crate::runtime::timeline::Gate;
use crate::{DType, Error, Plan, Result, Stream, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ran {
    NotYet,
    Once,
    /// Only in part, or twice.
    Spoiled,
}

#[derive(Debug)]
pub struct Progress {
    state: Mutex<State>,
    /// `[layers]`: how often each has run from a graph of the caller's own, which only the device sees.
    counts: Tensor,
}

#[derive(Debug, Default)]
struct State {
    shape: Option<StepShape>,
    layers: Vec<Ran>,
    /// The shapes that the caller has captured.
    captured: HashSet<StepShape>,
    /// `counts`, as of the last look at it.
    counts: Vec<i64>,
}

impl Progress {
    pub fn new(stream: &Stream, layers: usize) -> Result<Arc<Self>> {
        let state = State {
            layers: vec![Ran::NotYet; layers],
            counts: vec![0; layers],
            ..State::default()
        };
        let counts = Tensor::zeros(stream, DType::I64, &[layers])?;
        Ok(Arc::new(Self { state: Mutex::new(state), counts }))
    }

    /// Begins a step of this shape, or ends one.
    pub fn set_step(&self, shape: Option<StepShape>) {
        let mut state = lock(&self.state);
        state.shape = shape;
        state.layers.fill(Ran::NotYet);
    }

    /// How each layer has run. If a graph of the caller's may have run it, this waits for the stream.
    pub fn layers(&self, stream: &Stream) -> Result<Vec<Ran>> {
        let is_unseen = {
            let state = lock(&self.state);
            state.shape.is_some_and(|shape| state.captured.contains(&shape))
        };
        let counts = is_unseen.then(|| self.counts.view().to_vec::<i64>(stream)).transpose()?;
        let State { layers, counts: before, .. } = &mut *lock(&self.state);
        for ((ran, before), count) in
            layers.iter_mut().zip(before).zip(counts.into_iter().flatten())
        {
            *ran = match (*ran, count - std::mem::replace(before, count)) {
                (ran, 0) => ran,
                (Ran::NotYet, 1) => Ran::Once,
                _ => Ran::Spoiled,
            };
        }
        Ok(layers.clone())
    }

    /// An empty plan that lets what follows it run only as this layer's one run of such a step.
    pub fn turn<'a>(
        self: &'a Arc<Self>,
        layer: usize,
        shape: StepShape,
        stream: &'a Stream,
    ) -> Result<Plan<'a>> {
        let mut planner = Planner::new(stream);
        planner.keep("batcher", self.counts.view())?;
        // SAFETY: there are no launches, and the gate's counter is in the memory that is kept.
        let plan = unsafe { planner.finish(Vec::new()) };
        Ok(plan.behind(Arc::new(Turn { progress: self.clone(), layer, shape })))
    }
}

struct Turn {
    progress: Arc<Progress>,
    layer: usize,
    shape: StepShape,
}

impl Gate for Turn {
    fn enter(&self) -> Result<()> {
        let (mut state, layer) = (lock(&self.progress.state), self.layer);
        let reason = match (state.shape, state.layers[layer]) {
            (None, _) => "the batcher has no step in progress".into(),
            (Some(shape), _) if shape != self.shape => {
                format!("it is for {:?}, but the step is {shape:?}", self.shape)
            }
            (_, Ran::NotYet) => {
                state.layers[layer] = Ran::Spoiled;
                return Ok(());
            }
            _ => format!("layer {layer} has already run this step"),
        };
        Err(Error::out_of_order("launch a mixer", reason))
    }

    fn undo(&self) {
        lock(&self.progress.state).layers[self.layer] = Ran::NotYet;
    }

    fn leave(&self) {
        lock(&self.progress.state).layers[self.layer] = Ran::Once;
    }

    fn counter(&self) -> Launch {
        lock(&self.progress.state).captured.insert(self.shape);
        let offset = self.layer * size_of::<i64>();
        Launch::new(&COUNT, 1, self.progress.counts.view().address() + offset as u64)
    }
}
