# Two ranks on the CPU, to try a script without a GPU. Start them with mpirun.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_CPU
num_machines: 1
num_processes: 2
mixed_precision: 'no'
use_cpu: true
