//! The element types, as safetensors files name them.

use safetensors::Dtype;

use crate::DType;

const DTYPES: [(Dtype, DType); 10] = [
    (Dtype::F32, DType::F32),
    (Dtype::BF16, DType::BF16),
    (Dtype::F16, DType::F16),
    (Dtype::F8_E4M3, DType::F8E4M3),
    (Dtype::I8, DType::I8),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::U8, DType::U8),
    (Dtype::U32, DType::U32),
    (Dtype::BOOL, DType::U8),
];

pub fn dtype_of(stored_as: Dtype) -> Option<DType> {
    DTYPES.into_iter().find(|pair| pair.0 == stored_as).map(|pair| pair.1)
}

pub fn stored_as(dtype: DType) -> Dtype {
    DTYPES.into_iter().find(|pair| pair.1 == dtype).expect("every type is listed").0
}
