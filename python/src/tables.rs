//! vLLM's tables of rows, cut to what the library takes.

use ferromamba::View;
use ferromamba::ssd::Snapshots;

use crate::argument::extents;
use crate::error::{Result, invalid};

/// The most tokens in a row of decode.
pub const MAX_TOKENS: usize = 16;

/// How many rows a call has: those of its bounds, or else `dense`.
pub fn count_rows(dense: usize, bounds: Option<View<'_>>) -> Result<usize> {
    let of_bounds =
        |bounds| Ok(extents("cu_seqlens", &bounds, ["batch + 1"])?[0].saturating_sub(1));
    bounds.map_or(Ok(dense), of_bounds)
}

/// A table's first `rows`: vLLM's may be longer.
pub fn first_rows(table: View<'_>, rows: usize) -> Result<View<'_>> {
    let is_longer = table.shape().first().is_some_and(|&len| len > rows);
    Ok(if is_longer { table.narrow(0, 0..rows)? } else { table })
}

/// Each row's first slot, from a table that may have one for each token.
pub fn first_slots(table: View<'_>, rows: usize) -> Result<View<'_>> {
    let table = first_rows(table, rows)?;
    Ok(if table.shape().len() == 2 { table.select(1, 0)? } else { table })
}

/// The rows of a table with a slot for each token.
pub fn token_slots<'a>(
    name: &str,
    table: View<'a>,
    rows: usize,
    bounds: Option<View<'_>>,
) -> Result<View<'a>> {
    let [_, columns] = extents(name, &table, ["batch", "tokens"])?;
    // With no bounds a row has one token, but may start from any column.
    if bounds.is_none() && columns > 1 {
        let rule = "be given with several columns of slots";
        return Err(invalid("cu_seqlens", rule, format_args!("None")).into());
    }
    first_rows(table, rows)
}

/// The package gives all three or none.
pub fn snapshots([bounds, offsets, slots]: [Option<View<'_>>; 3]) -> Option<Snapshots<'_>> {
    Some(Snapshots { cu_snapshots: bounds?, offsets: offsets?, slots: slots? })
}
