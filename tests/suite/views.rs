//! Tensors and views.

use ferromamba::{DType, Error, Stream, Tensor, View, ViewMut};

use crate::support::{assert_invalid, device, stream};

#[test]
fn strided_views_read_and_write_only_their_elements() {
    let stream = stream();
    let mut table = Tensor::from_slice(&stream, &[3, 4], &(0..12).collect::<Vec<i32>>()).unwrap();
    assert_eq!(table.view().select(1, 2).unwrap().to_vec::<i32>(&stream).unwrap(), [2, 6, 10]);

    let mut middle = table.view_mut().narrow(1, 1..3).unwrap().narrow(0, 1..3).unwrap();
    middle.copy_from_slice(&stream, &[-1, -2, -3, -4]).unwrap();
    assert_eq!(
        table.view().to_vec::<i32>(&stream).unwrap(),
        [0, 1, 2, 3, 4, -1, -2, 7, 8, -3, -4, 11]
    );
}

#[test]
fn foreign_memory_is_used_in_place() {
    let stream = stream();
    let owner = Tensor::from_slice(&stream, &[6], &[0f32, 1.0, 2.0, 3.0, 4.0, 5.0]).unwrap();
    // SAFETY: the six elements are the owner's, which outlives the view.
    let transposed =
        unsafe { View::from_raw(owner.view().address(), DType::F32, &[3, 2], &[1, 3]) };
    assert_eq!(transposed.unwrap().to_vec::<f32>(&stream).unwrap(), [0.0, 3.0, 1.0, 4.0, 2.0, 5.0]);
}

#[test]
fn bad_views_are_refused() {
    let stream = stream();
    let mut tensor = Tensor::zeros(&stream, DType::F32, &[2, 6]).unwrap();
    let view = tensor.view();
    assert_invalid(view.narrow(1, 4..7), "range", "0..6");
    assert_invalid(view.narrow(2, 0..1), "axis", "below the rank");
    assert_invalid(view.select(0, 2), "index", "below 2");
    assert_invalid(view.unflatten(1, &[4, 2]), "extents", "multiply to 6");
    assert_invalid(view.to_vec::<i32>(&stream), "T", "f32");
    assert_invalid(
        view.to_vec::<f32>(&Stream::new(&device(0)).unwrap()),
        "view",
        "stream's device",
    );
    assert_invalid(tensor.view_mut().copy_from_slice(&stream, &[0f32; 11]), "values", "number 12");
    // SAFETY: each is refused, so nothing is ever read or written.
    unsafe {
        assert_invalid(View::from_raw(0, DType::F32, &[1], &[1]), "address", "nonzero");
        assert_invalid(View::from_raw(258, DType::F32, &[1], &[1]), "address", "0x102");
        assert_invalid(View::from_raw(256, DType::F32, &[1, 1], &[1]), "strides", "2 axes");
        assert_invalid(
            ViewMut::from_raw(256, DType::F32, &[2, 2], &[1, 1]),
            "strides",
            "overlapping",
        );
    }
}

#[test]
fn too_much_memory_is_an_error_and_the_device_still_works() {
    let stream = stream();
    let refused = Tensor::zeros(&stream, DType::U8, &[1 << 60]);
    assert!(
        matches!(refused, Err(Error::OutOfMemory { bytes, .. }) if bytes == 1 << 60),
        "{refused:?}"
    );
    let zeros = Tensor::zeros(&stream, DType::I64, &[2]).unwrap();
    assert_eq!(zeros.view().to_vec::<i64>(&stream).unwrap(), [0, 0]);
}
