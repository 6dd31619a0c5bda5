//! The part of a stored matrix that one rank loads.

use std::ops::Range;

/// Some of a matrix's rows, each range with a factor, and some of its columns. A vector has one column.
#[derive(Clone, Debug)]
pub struct Cut {
    /// The stored shape.
    pub whole: [usize; 2],
    pub rows: Vec<(Range<usize>, f32)>,
    pub columns: Range<usize>,
}

impl Cut {
    pub fn rows_of(whole: [usize; 2], rows: &[(Range<usize>, f32)]) -> Self {
        Self { whole, rows: rows.into(), columns: 0..whole[1] }
    }

    pub fn shape(&self) -> [usize; 2] {
        [self.rows.iter().map(|(rows, _)| rows.len()).sum(), self.columns.len()]
    }

    /// Whether it changes nothing.
    pub fn is_whole(&self) -> bool {
        self.shape() == self.whole && self.each_row().eq((0..self.whole[0]).map(|row| (row, 1.0)))
    }

    /// The same with every factor multiplied.
    pub fn times(mut self, factor: f32) -> Self {
        self.rows.iter_mut().for_each(|(_, own)| *own *= factor);
        self
    }

    /// Each row that it keeps, with its factor.
    pub fn each_row(&self) -> impl Iterator<Item = (usize, f32)> {
        self.rows.iter().flat_map(|(rows, factor)| rows.clone().map(|row| (row, *factor)))
    }

    /// Its elements in order, each as `convert` makes it from the stored one and its factor.
    pub fn apply<T: Copy, U>(&self, stored: &[T], convert: impl Fn(T, f32) -> U) -> Vec<U> {
        let convert = &convert;
        let of_row = |(row, factor): (usize, f32)| {
            stored[row * self.whole[1]..][self.columns.clone()]
                .iter()
                .map(move |&value| convert(value, factor))
        };
        self.each_row().flat_map(of_row).collect()
    }
}
