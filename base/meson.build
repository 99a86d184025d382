base_sources = files(
  'bulk.c',
  'deferred.c',
  'diag.c',
  'file.c',
  'map.c',
  'mapping.c',
  'memory.c',
  'parallel.c',
  'spool.c',
  'suggest.c',
  'terminal.c',
  'text.c',
  'timeline.c',
  'workers.c',
)
base_needs = [libm, threads, xxhash]
base = declare_dependency(include_directories: root, dependencies: base_needs,
  link_with: static_library('base', base_sources, include_directories: root, dependencies: base_needs, pic: true))
