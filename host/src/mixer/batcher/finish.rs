//! The end of a step: keeping its tokens and its blocks, or giving it up.

use super::{Batcher, Running, no_step};
use crate::cache::{Note, Origin, Slot};
use crate::mixer::Request;
use crate::mixer::progress::Ran;
use crate::runtime::error::require;
use crate::runtime::tensor::staging;
use crate::ssd::{Accept, Materialize};
use crate::{Error, Result, Tensor, View};

/// A source, how many of its pending tokens to keep, and a destination.
type Move = (Slot, usize, Slot);

impl Batcher<'_> {
    /// Ends the step, once every layer has been launched. `accepted_drafts` has, for each row, how
    /// many of its drafts to keep. If the device fails here, the step's requests lose their states.
    pub fn finish(&mut self, accepted_drafts: &[usize]) -> Result<()> {
        let (_, rows) = self.step.as_ref().ok_or_else(no_step)?;
        let drafts: Vec<_> = rows.iter().map(|row| row.drafts).collect();
        let fits = accepted_drafts.len() == drafts.len()
            && accepted_drafts.iter().zip(&drafts).all(|(kept, all)| kept <= all);
        require!(
            fits,
            "accepted_drafts",
            accepted_drafts,
            "be at most the rows' drafts, {drafts:?}"
        );
        self.stream.idle_queue("finish a step")?;
        let layers = self.progress.layers(&self.stream)?;
        if let Some(layer) =
            layers.iter().position(|&ran| ran != Ran::Once).filter(|_| !rows.is_empty())
        {
            let reason =
                format!("layer {layer} has not run it exactly once, and `abort` gives it up");
            return Err(Error::out_of_order("finish the step", reason));
        }

        let outcome = self.keep_tokens(accepted_drafts);
        let (_, rows) = self.step.as_mut().ok_or_else(no_step)?;
        let blocks =
            rows.iter_mut().filter(|_| outcome.is_ok()).flat_map(|row| row.snapshots.drain(..));
        for (block, slot) in blocks {
            self.prefixes.insert(&mut self.cache, block, slot)?;
        }
        self.close_step(outcome.is_err()).and(outcome)
    }

    /// Gives the step up, and caches none of its blocks. If no layer has been launched, its requests
    /// are as they were. Otherwise their states are lost: this returns them, and they can only be
    /// released and admitted again.
    pub fn abort(&mut self) -> Result<Vec<Request>> {
        self.step.as_ref().ok_or_else(no_step)?;
        self.stream.idle_queue("abort a step")?;
        let layers = self.progress.layers(&self.stream);
        self.close_step(!layers.is_ok_and(|layers| layers.iter().all(|&ran| ran == Ran::NotYet)))
    }

    /// Ends the step, and frees the slots of the blocks that it still has. Gives the lost requests.
    pub(super) fn close_step(&mut self, is_lost: bool) -> Result<Vec<Request>> {
        let (_, rows) = self.step.take().ok_or_else(no_step)?;
        self.progress.set_step(None);
        for Running { request, snapshots, .. } in &rows {
            snapshots.iter().try_for_each(|&(_, slot)| self.cache.free(slot))?;
            let admitted = self.requests.get_mut(request).expect("it is running");
            (admitted.is_running, admitted.is_lost) = (false, is_lost);
            if !is_lost {
                self.cache.set_note(request.0, Note::Holds(admitted.text.origin()))?;
            }
        }
        Ok(rows.iter().filter(|_| is_lost).map(|row| row.request).collect())
    }

    /// Adds each row's kept tokens to its request, and stores the blocks that decode rows finish.
    fn keep_tokens(&mut self, accepted_drafts: &[usize]) -> Result<()> {
        let (shape, mut rows) = self.step.take().ok_or_else(no_step)?;
        let (mut accepted, mut finishing) = (Vec::new(), Vec::new());
        for (row, kept_drafts) in rows.iter_mut().zip(accepted_drafts) {
            let (own, kept) = (row.request.0, row.tokens.len() - row.drafts + kept_drafts);
            let (start, block) = self.extend(row, kept);
            if row.is_decode {
                accepted.push((own, kept, own));
                let reserve = |block| Some((block, self.prefixes.reserve(&mut self.cache)?));
                row.snapshots.extend(block.and_then(reserve));
                finishing.extend(
                    row.snapshots
                        .iter()
                        .map(|(block, slot)| (own, block.tokens as usize - start, *slot)),
                );
            }
        }
        self.step = Some((shape, rows));
        // A block that ends inside the step is stored first, while those tokens are still pending.
        self.fold(&finishing)?;
        if shape.speculates() && !accepted.is_empty() {
            self.upload_moves(&accepted)?;
            let [slots, counts, _] = columns(&self.moves, accepted.len());
            Accept::new(&mut self.cache, slots?, counts?).plan(&self.stream)?.launch()?;
        }
        Ok(())
    }

    /// Gives how many tokens the request had, and the first block that it has now finished, if that
    /// should be cached.
    fn extend(&mut self, row: &Running, kept: usize) -> (usize, Option<Origin>) {
        let start = self.requests[&row.request].text.tokens().len();
        let may_share = !self.is_invariant || self.is_canonical(start, row.is_decode);
        let admitted = self.requests.get_mut(&row.request).expect("it is running");
        (admitted.rest_of_prompt, admitted.shares_blocks) =
            (None, admitted.shares_blocks && may_share);
        let block = admitted.text.extend(&row.tokens[..kept]).first().copied();
        (
            start,
            block.filter(|block| {
                admitted.shares_blocks && self.prefixes.find(block.digest).is_none()
            }),
        )
    }

    /// Enqueues folding a request's ring into its slot, whose state is then the true one. Serving
    /// never needs this, but reading the state does.
    pub fn materialize(&mut self, request: Request) -> Result<()> {
        self.check_no_step("request")?;
        self.admitted(request)?;
        self.fold(&[(request.0, 0, request.0)])
    }

    /// Stores each source, with its live entries and its kept ones, in its destination.
    fn fold(&mut self, moves: &[Move]) -> Result<()> {
        if moves.is_empty() {
            return Ok(());
        }
        self.upload_moves(moves)?;
        let [sources, counts, destinations] = columns(&self.moves, moves.len());
        let op = match &self.a {
            Some(a) => Materialize::new(&mut self.cache, a.view(), sources?),
            None => Materialize::delta(&mut self.cache, sources?),
        };
        op.accepted(counts?).destination_indices(destinations?).plan(&self.stream)?.launch()
    }

    fn upload_moves(&mut self, moves: &[Move]) -> Result<()> {
        let (sources, destinations): (Vec<_>, Vec<_>) =
            moves.iter().map(|&(source, _, destination)| (source, destination)).unzip();
        let mut tables = [
            self.cache.indices(&sources)?,
            moves.iter().map(|row| row.1 as i32).collect(),
            self.cache.indices(&destinations)?,
        ];
        tables.iter_mut().for_each(|table| table.resize(self.config.max_rows, -1));
        staging::upload(&self.stream, &[self.moves.view()], bytemuck::cast_slice(&tables.concat()))
    }
}

fn columns(moves: &Tensor, len: usize) -> [Result<View<'_>>; 3] {
    [0, 1, 2].map(|table| moves.view().select(0, table)?.narrow(0, 0..len))
}
