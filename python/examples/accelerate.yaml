compute_environment: LOCAL_MACHINE
distributed_type: MULTI_CPU
main_process_port: 0
num_machines: 1
num_processes: 2
use_cpu: true
