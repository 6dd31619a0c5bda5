//! What all ops share: checking arguments, choosing a kernel, and the result of both.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use ferromamba_kernels::abi::Array;
use ferromamba_kernels::entry::Kernel;
use ferromamba_kernels::isa::tensor_map::TensorMapSpec;

use crate::runtime::driver::Launch;
use crate::runtime::error::require;
use crate::runtime::timeline::{Gate, Needs};
use crate::{DType, Device, Error, Result, Stream, View, ViewMut};

pub(crate) const FLOATS: &[DType] = &[DType::F32, DType::BF16, DType::F16];
pub(crate) const STATES: &[DType] =
    &[DType::F32, DType::BF16, DType::F16, DType::I8, DType::F8E4M3];
/// The types of state that have scales.
pub(crate) const CODED: &[DType] = &[DType::I8, DType::F8E4M3];
pub(crate) const ACTIVATIONS: &[DType] = &[DType::BF16, DType::F16];
pub(crate) const INDICES: &[DType] = &[DType::I32, DType::U32, DType::I64];
pub(crate) const CODES: &[DType] = &[DType::F8E4M3];
pub(crate) const SCALES: &[DType] = &[DType::F32];
pub(crate) const FLAGS: &[DType] = &[DType::U8];

/// The largest extent, and the most blocks in a grid. It leaves kernels room to round up in `i32`.
pub(crate) const MAX_COUNT: usize = i32::MAX as usize - (1 << 16);

/// A class of kernel. An op takes the tuned one where that can, unless it is told which.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tier {
    /// For the shapes that real models have.
    Tuned,
    /// For any valid shape and alignment, with no instruction newer than Ampere's.
    General,
}

/// A checked call, ready to launch. It borrows the call's tensors.
#[must_use = "a plan does nothing until it is launched"]
pub struct Plan<'a> {
    stream: &'a Stream,
    launches: Vec<Launch>,
    needs: Needs,
    declined: Option<String>,
}

impl Plan<'_> {
    /// Enqueues the call. It never allocates device memory, copies from the host or waits, so a
    /// graph can capture it. A kernel's first launch on a device also loads its code.
    pub fn launch(&self) -> Result<()> {
        // SAFETY: `Planner::finish`'s caller vouched for the launches.
        unsafe { self.stream.enqueue(&self.launches, &self.needs) }
    }

    /// The names of the kernels that it launches, in order. They are for people, and may change.
    pub fn kernels(&self) -> impl Iterator<Item = &str> {
        self.launches.iter().filter(|launch| launch.blocks > 0).map(|launch| launch.entry.name)
    }

    /// Why the tuned kernel declined the call, if it did.
    pub fn declined(&self) -> Option<&str> {
        self.declined.as_deref()
    }

    /// This and then `next`, which must be for the same stream.
    pub(crate) fn then(mut self, next: Self) -> Self {
        self.launches.extend(next.launches);
        self.needs.extend(&next.needs);
        Self { declined: self.declined.or(next.declined), ..self }
    }

    /// The same, to be launched only when `gate` allows.
    pub(crate) fn behind(mut self, gate: Arc<dyn Gate>) -> Self {
        self.needs.gates.push(gate);
        self
    }

    #[cfg(feature = "cli")]
    pub(crate) fn launches(&self) -> &[Launch] {
        &self.launches
    }

    /// Enqueues these of its kernels, whatever its gates say, to time them.
    #[cfg(feature = "cli")]
    pub(crate) fn launch_some(&self, kernels: Range<usize>) -> Result<()> {
        let all: Vec<_> =
            self.launches.iter().filter(|launch| launch.blocks > 0).cloned().collect();
        let needs = Needs { gates: Vec::new(), ..self.needs.clone() };
        // SAFETY: as for `launch`. No kernel's accesses depend on what an earlier one wrote.
        unsafe { self.stream.enqueue(&all[kernels], &needs) }
    }
}

impl fmt::Debug for Plan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Plan").field(&self.kernels().collect::<Vec<_>>()).finish()
    }
}

/// A kernel's answer to a call: yes, or why not.
pub(crate) type Verdict<T = ()> = std::result::Result<T, String>;

/// Declines the call unless a condition holds.
macro_rules! decline_unless {
    ($condition:expr, $($reason:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($reason)+));
        }
    };
}

pub(crate) use decline_unless;

/// Checks one call's arguments, and collects the memory that they use.
#[derive(Clone)]
pub(crate) struct Planner<'a> {
    stream: &'a Stream,
    needs: Needs,
    /// The caller's own memory, of which the emulator must be told.
    foreign: Vec<Range<u64>>,
    declined: Option<String>,
}

impl<'a> Planner<'a> {
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, needs: Needs::default(), foreign: Vec::new(), declined: None }
    }

    pub fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// Checks that a view is on the stream's device, and keeps its memory alive for graphs.
    pub fn keep(&mut self, argument: &'static str, view: View<'a>) -> Result<()> {
        view.check_device(argument, self.stream)?;
        self.needs.memory.extend(view.owner.cloned());
        if view.owner.is_none() && self.stream.device().info().is_emulator {
            self.foreign.push(view.address()..view.address() + view.layout.span_bytes());
        }
        Ok(())
    }

    /// Checks a tensor argument. An axis of one element gets stride 0, whatever the caller gave.
    pub fn array<const RANK: usize>(
        &mut self,
        argument: &'static str,
        view: View<'a>,
        shape: [u32; RANK],
        dtypes: &[DType],
    ) -> Result<Array<RANK>> {
        let (dtype, shape) = (view.dtype(), shape.map(|extent| extent as usize));
        require!(view.shape() == shape, argument, view.shape(), "have the shape {shape:?}");
        require!(dtypes.contains(&dtype), argument, dtype, "have one of the types {dtypes:?}");
        self.keep(argument, view)?;
        let stride_bytes = std::array::from_fn(|axis| match shape[axis] {
            1 => 0,
            _ => (view.strides()[axis] * dtype.size_bytes()) as u64,
        });
        Ok(Array { address: view.address(), stride_bytes, dtype })
    }

    /// As [`Self::array`], for an argument that may be left out.
    pub fn optional<const RANK: usize>(
        &mut self,
        argument: &'static str,
        view: Option<View<'a>>,
        shape: [u32; RANK],
        dtypes: &[DType],
    ) -> Result<Array<RANK>> {
        view.map_or(Ok(Array::ABSENT), |view| self.array(argument, view, shape, dtypes))
    }

    /// Checks an optional argument that is one f32, in any shape.
    pub fn scalar(&mut self, argument: &'static str, view: Option<View<'a>>) -> Result<Array<0>> {
        let Some(view) = view else { return Ok(Array::ABSENT) };
        require!(view.layout.len() == 1, argument, view.shape(), "have one element");
        require!(view.dtype() == DType::F32, argument, view.dtype(), "have the type F32");
        self.keep(argument, view)?;
        Ok(Array { address: view.address(), stride_bytes: [], dtype: DType::F32 })
    }

    /// Checks a workspace of at least `bytes`.
    pub fn workspace(&mut self, workspace: ViewMut<'a>, bytes: usize) -> Result<View<'a>> {
        let view = workspace.into_view();
        let is_valid = view.dtype() == DType::U8
            && matches!((view.shape(), view.strides()), (&[len], [1]) if len >= bytes)
            && view.address().is_multiple_of(16);
        let value = format_args!("{} {:?} at {:#x}", view.dtype(), view.shape(), view.address());
        require!(
            is_valid,
            "workspace",
            value,
            "be a dense u8 vector of at least {bytes}, aligned to 16"
        );
        self.keep("workspace", view)?;
        Ok(view)
    }

    /// What `tuned` gives, unless it declines the call and the general kernel must take that. A forced
    /// tier never falls back.
    pub fn choose<T>(
        &mut self,
        forced: Option<Tier>,
        tuned: impl FnOnce() -> Verdict<T>,
    ) -> Result<Option<T>> {
        match ((forced != Some(Tier::General)).then(tuned).transpose(), forced) {
            (Ok(chosen), _) => Ok(chosen),
            (Err(reason), Some(_)) => Err(Error::unsupported("the tuned kernel", reason)),
            (Err(reason), None) => {
                self.note_declined(reason);
                Ok(None)
            }
        }
    }

    /// Notes why a faster kernel was passed over.
    pub fn note_declined(&mut self, reason: String) {
        self.declined = Some(reason);
    }

    /// # Safety
    /// Each launch must meet its kernel's contract, using only memory that this planner has seen,
    /// and writing only what the op borrows mutably.
    pub unsafe fn finish(self, mut launches: Vec<Launch>) -> Plan<'a> {
        launches.iter_mut().for_each(|launch| launch.foreign.clone_from(&self.foreign));
        Plan { stream: self.stream, launches, needs: self.needs, declined: self.declined }
    }
}

/// The first of some kernels that a device can run, or why it cannot run the last.
pub(crate) fn first_on<P>(
    device: &Device,
    kernels: impl IntoIterator<Item = &'static Kernel<P>>,
) -> Verdict<&'static Kernel<P>> {
    let mut verdict = Err("it is not built for this call".into());
    for kernel in kernels {
        verdict = device.info().target(&kernel.entry, kernel.entry.shared_bytes).map(|_| kernel);
        if verdict.is_ok() {
            break;
        }
    }
    verdict
}

/// The extents of an argument whose axes are called `axes`.
pub(crate) fn extents<const RANK: usize>(
    argument: &'static str,
    view: &View<'_>,
    axes: [&str; RANK],
) -> Result<[u32; RANK]> {
    let shape = view.shape();
    require!(shape.len() == RANK, argument, shape, "have the shape [{}]", axes.join(", "));
    let fits = shape.iter().all(|&extent| extent <= MAX_COUNT);
    require!(fits, argument, shape, "have no extent above {MAX_COUNT}");
    Ok(std::array::from_fn(|axis| shape[axis] as u32))
}

/// The size of a grid with one block for each combination of `factors`.
pub(crate) fn grid(argument: &'static str, factors: &[u32]) -> Result<u32> {
    let blocks: u128 = factors.iter().map(|&factor| u128::from(factor)).product();
    require!(blocks <= MAX_COUNT as u128, argument, blocks, "take at most {MAX_COUNT} blocks");
    Ok(blocks as u32)
}

/// Whether an array's rows are dense and start on multiples of `bytes`.
pub(crate) fn has_aligned_rows<const RANK: usize>(array: &Array<RANK>, bytes: u64) -> bool {
    let (&last, outer) = array.stride_bytes.split_last().expect("an array has an axis");
    last == array.dtype.size_bytes() as u64
        && array.address.is_multiple_of(bytes)
        && outer.iter().all(|stride| stride.is_multiple_of(bytes))
}

/// As [`has_aligned_rows`], with the reason. An absent array passes.
pub(crate) fn needs_aligned_rows<const RANK: usize>(
    argument: &str,
    array: &Array<RANK>,
    bytes: u64,
) -> Verdict {
    decline_unless!(
        !array.is_present() || has_aligned_rows(array, bytes),
        "`{argument}` needs dense rows that start on multiples of {bytes} bytes, but is at {:#x} \
         with strides of {:?} bytes",
        array.address,
        array.stride_bytes
    );
    Ok(())
}

/// Whether TMA can address an array, if it is present.
pub(crate) fn suits_tma<const RANK: usize>(argument: &str, array: &Array<RANK>) -> Verdict {
    let limit = TensorMapSpec::STRIDE_LIMIT_BYTES;
    decline_unless!(
        array.stride_bytes.iter().all(|&stride| stride < limit),
        "`{argument}` needs strides below {limit} bytes"
    );
    needs_aligned_rows(argument, array, TensorMapSpec::ALIGN_BYTES)
}
