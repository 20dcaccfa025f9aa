# NVIDIA A100 80 GB SXM, in hosts like the DGX A100. Links are in each direction.
tflops: 312
fp32_tflops: 19.5
memory_gib: 80
memory_gb_per_second: 2039
devices_per_host: 8
link_gb_per_second: 300    # NVLink
network_gb_per_second: 25  # 200 Gb/s of InfiniBand for each GPU
host_gb_per_second: 32     # PCIe 4
# As in the published runs against which this file is checked.
unfused_attention: true
