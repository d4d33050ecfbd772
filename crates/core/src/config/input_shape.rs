//! The shape of one image as it enters a network.

use super::image_size::ImageSize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct InputShape {
    pub size: ImageSize,
    /// Three, unless the images are a snapshot's.
    pub channels: usize,
}

impl InputShape {
    pub const RGB_CHANNELS: usize = 3;

    pub fn rgb(size: ImageSize) -> Self {
        Self { size, channels: Self::RGB_CHANNELS }
    }

    /// Of a batch with these [`Self::batch_dims`].
    pub fn of_batch([_, height, width, channels]: [usize; 4]) -> Self {
        Self { size: ImageSize { height, width }, channels }
    }

    /// The number of values in one image.
    pub fn len(self) -> usize {
        self.size.height.saturating_mul(self.size.width).saturating_mul(self.channels)
    }

    /// Height, width and channels.
    pub fn dims(self) -> [usize; 3] {
        [self.size.height, self.size.width, self.channels]
    }

    /// Channels last.
    pub fn batch_dims(self, images: usize) -> [usize; 4] {
        [images, self.size.height, self.size.width, self.channels]
    }
}
