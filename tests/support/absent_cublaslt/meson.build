# harness.py puts this folder on the library path, so it must hold no other library.
shared_library('cublasLt', 'cublaslt.c', 'others.c', soversion: '13', include_directories: root,
  dependencies: cuda_headers,
  link_args: '-Wl,--default-symver', override_options: ['b_sanitize=none'])
