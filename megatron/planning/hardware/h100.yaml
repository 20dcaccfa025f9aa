# NVIDIA H100 80 GB SXM, in hosts like the DGX H100. Links are in each direction.
tflops: 989
fp32_tflops: 67
memory_gib: 80
memory_gb_per_second: 3350
devices_per_host: 8
link_gb_per_second: 450    # NVLink
network_gb_per_second: 50  # 400 Gb/s of InfiniBand for each GPU
host_gb_per_second: 64     # PCIe 5
# Assumed, and lower than an A100's: under long products, the power limit lowers the clock.
sustained_share: 0.7
