//! A request, and what is known of the tokens that its state holds.

use blake3::{Hash, Hasher};

use crate::cache::{Origin, Slot};

/// An admitted request. Once it is released, using the handle is an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request(pub(super) Slot);

impl Request {
    /// The slot that holds its running state.
    pub fn slot(self) -> Slot {
        self.0
    }
}

/// One request's part of a step.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Row<'a> {
    /// The request.
    pub request: Request,
    /// Its next tokens: some of its prompt, or its latest token and any drafts.
    pub tokens: &'a [u32],
    /// How many of those, at the end, are drafts.
    pub drafts: usize,
}

impl<'a> Row<'a> {
    /// A row with no drafts.
    pub fn new(request: Request, tokens: &'a [u32]) -> Self {
        Self { request, tokens, drafts: 0 }
    }

    /// Marks the last tokens as drafts, which [`finish`](super::Batcher::finish) may reject.
    pub fn drafts(self, drafts: usize) -> Self {
        Self { drafts, ..self }
    }
}

/// The tokens that a state holds, with a running hash of them and of the request's salt.
#[derive(Clone, Debug)]
pub(super) struct Text {
    tokens: Vec<u32>,
    /// The hash at the end of each whole block.
    blocks: Vec<Hash>,
    block_size: usize,
    salt: [u8; 32],
    hasher: Hasher,
}

impl Text {
    pub fn new(salt: [u8; 32], block_size: Option<usize>) -> Self {
        let (block_size, hasher) = (block_size.unwrap_or(usize::MAX), Hasher::new_keyed(&salt));
        Self { tokens: Vec::new(), blocks: Vec::new(), block_size, salt, hasher }
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    #[cfg(feature = "cli")]
    pub fn blocks(&self) -> &[Hash] {
        &self.blocks
    }

    pub fn origin(&self) -> Origin {
        self.origin_at(self.tokens.len(), &self.hasher)
    }

    fn origin_at(&self, len: usize, hasher: &Hasher) -> Origin {
        Origin { tokens: len as u64, digest: hasher.finalize().into(), salt: self.salt }
    }

    /// The blocks that `more` tokens would finish, and the hasher after them all.
    fn hash(&self, more: &[u32]) -> (Vec<Origin>, Hasher) {
        let (mut blocks, mut hasher, mut len, mut rest) =
            (Vec::new(), self.hasher.clone(), self.tokens.len(), more);
        while let Some(block) = rest.split_off(..self.block_size - len % self.block_size) {
            len += block.len();
            blocks.push(self.origin_at(len, hasher.update(bytemuck::cast_slice(block))));
        }
        hasher.update(bytemuck::cast_slice(rest));
        (blocks, hasher)
    }

    /// The blocks that `more` tokens would finish.
    pub fn blocks_of(&self, more: &[u32]) -> Vec<Origin> {
        self.hash(more).0
    }

    /// Adds tokens, and gives the blocks that they finish.
    pub fn extend(&mut self, more: &[u32]) -> Vec<Origin> {
        let blocks;
        (blocks, self.hasher) = self.hash(more);
        self.tokens.extend(more);
        self.blocks.extend(blocks.iter().map(|block| Hash::from(block.digest)));
        blocks
    }
}
