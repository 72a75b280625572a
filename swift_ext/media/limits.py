"""How large media may be. Each limit lies above what cameras and datasets really hold."""

# A 200-megapixel phone photo is 16,320 x 12,240. Pillow holds 4 bytes a pixel.
MAX_IMAGE_PIXELS = 300_000_000

# In a PDF or TIFF.
MAX_PAGES = 10_000

# 8K is 33 million pixels, and the 12K cinema formats are up to 99 million.
MAX_FRAME_PIXELS = 100_000_000

# Over nine hours at 60 frames a second.
MAX_VIDEO_FRAMES = 2_000_000

# A download is held in memory.
MAX_DOWNLOAD_BYTES = 2 * 1024**3

# Images and videos in one row.
MAX_MEDIA_PER_ROW = 1_024

# Images in a video that is given as a list of frames.
MAX_LISTED_FRAMES = 16_384
