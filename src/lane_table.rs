//! Something for each of a connection's lanes, found with one load.

use std::ops::{Index, IndexMut};

/// Any byte is an index, so a lane's number needs no check against a length.
pub struct LaneTable<T>([Option<Box<T>>; 256]);

impl<T> LaneTable<T> {
    pub fn empty() -> Self {
        Self(std::array::from_fn(|_| None))
    }

    #[inline]
    pub fn get(&self, lane: usize) -> Option<&T> {
        self.0.get(lane)?.as_deref()
    }

    #[inline]
    pub fn get_mut(&mut self, lane: usize) -> Option<&mut T> {
        self.0.get_mut(lane)?.as_deref_mut()
    }

    pub fn insert(&mut self, lane: usize, value: T) {
        self.0[lane] = Some(Box::new(value));
    }

    pub fn remove(&mut self, lane: usize) -> Option<T> {
        self.0[lane].take().map(|value| *value)
    }

    /// Up to the first lane that has nothing.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map_while(Option::as_deref)
    }

    /// As `iter`.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().map_while(Option::as_deref_mut)
    }
}

impl<T> FromIterator<T> for LaneTable<T> {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        let mut values = values.into_iter().fuse();
        Self(std::array::from_fn(|_| values.next().map(Box::new)))
    }
}

impl<T> Index<usize> for LaneTable<T> {
    type Output = T;

    #[inline]
    fn index(&self, lane: usize) -> &T {
        self.get(lane).expect("the lane exists")
    }
}

impl<T> IndexMut<usize> for LaneTable<T> {
    #[inline]
    fn index_mut(&mut self, lane: usize) -> &mut T {
        self.get_mut(lane).expect("the lane exists")
    }
}
