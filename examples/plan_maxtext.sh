#!/bin/bash
# Finds the best batch size, remat policy and tensor parallelism for MaxText's Llama 3.1 8B on three
# pods. docs/maxtext.md says how to install MaxText. Arguments go to `pocketpod plan`, as in:
#
#     examples/plan_maxtext.sh --report plan --price v6e=2.7
set -euo pipefail

export DECOUPLE_GCLOUD=TRUE
# The compiler's flags decide what overlaps, so use those that you will use on the pod. These, the
# attention's blocks and the offloaded tensors are from Google's recipe for this model on Trillium,
# whose other flags change no estimate.
export LIBTPU_INIT_ARGS="--xla_tpu_scoped_vmem_limit_kib=98304 \
--xla_tpu_enable_data_parallel_all_reduce_opt=true --xla_tpu_enable_ag_backward_pipelining=true \
--xla_tpu_enable_async_collective_fusion_fuse_all_reduce=false \
--xla_tpu_enable_sparse_core_collective_offload_all_reduce=true"
blocks=(sa_block_{q,kv,kv_compute,q_dkv,kv_dkv,kv_dkv_compute,q_dq,kv_dq}=2048)
offloaded=({decoder_layer_input,out_proj,query_proj,key_proj,value_proj}=offload)

base="$(python -c 'import importlib.util as u; print(u.find_spec("maxtext").origin)')"
base="$(dirname "$base")/configs/base.yml"

exec python -m pocketpod plan --topology v6e-64..256 --vary remat=custom,full,save_qkv_proj --vary tp=1,4 \
  --largest batch=1..32 --work 'batch*devices*8192' "$@" \
  -m maxtext.trainers.pre_train.train "$base" model_name=llama3.1-8b max_target_length=8192 \
  'per_device_batch_size={batch}' 'remat_policy={remat}' 'ici_tensor_parallelism={tp}' \
  attention=flash use_iota_embed=true sa_use_fused_bwd_kernel=true "${blocks[@]}" "${offloaded[@]}" \
  allow_split_physical_axes=true dataset_type=synthetic steps=10 \
  run_name=plan base_output_directory="$PWD/out" jax_cache_dir= enable_checkpointing=false \
  enable_tensorboard=false enable_goodput_recording=false monitor_goodput=false
