use ferromamba::cache::{CacheConfig, StateCache};
use ferromamba::{Result, Stream};

fn fork(stream: &Stream) -> Result<Vec<i32>> {
    let config = CacheConfig::new(24, 64, [128, 64, 128]).null_slot(0);
    let mut cache = StateCache::new(stream, &config)?;
    let (parent, child) = (cache.allocate()?, cache.allocate()?);
    cache.copy(stream, parent, child)?;
    cache.indices(&[parent, child])
}
