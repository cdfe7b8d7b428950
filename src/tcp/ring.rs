//! Places by number, which take memory only as they come into use. Most connections are quiet.

/// It never allocates after it is made.
pub struct Ring<T, const N: usize>(Vec<T>);

impl<T: Default, const N: usize> Ring<T, N> {
    pub fn new() -> Self {
        Self(Vec::with_capacity(N))
    }

    /// `None` stands for the default.
    #[inline]
    pub fn get(&self, number: u32) -> Option<&T> {
        self.0.get(number as usize % N)
    }

    #[inline]
    pub fn at(&mut self, number: u32) -> &mut T {
        let index = number as usize % N;
        if index >= self.0.len() {
            self.0.resize_with(index + 1, T::default);
        }
        &mut self.0[index]
    }
}
