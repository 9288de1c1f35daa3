"""The largest inputs that kagglekit accepts. Each limit is far above the sizes of real competitions."""

TABLE_BYTES = 1 << 30
TABLE_ROWS = 5_000_000
TABLE_CELLS = 1_000_000_000  # rows x classes
CLASSES = 20_000
AUDIO_SECONDS = 24 * 3600
SAMPLE_RATES = range(1_000, 768_001)  # Hz
WINDOW_FRAMES = 100_000
ZIP_MEMBER_BYTES = 8 << 30  # uncompressed

# Digital silence compresses 1000:1, so the compression ratio is checked only above ZIP_RATIO_FROM_BYTES.
ZIP_RATIO = 200
ZIP_RATIO_FROM_BYTES = 256 << 20
