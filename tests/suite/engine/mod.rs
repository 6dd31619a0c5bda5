//! An engine that owns everything: its memory, its tables and its shards.

mod alone;
mod guide;
mod memory;
mod pager;
mod protocols;
mod rig;
mod shards;
mod waits;
