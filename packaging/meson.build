# What `meson install` adds to mpc, libmpcrt and mpc.h.
import('pkgconfig').generate(name: 'mpcrt', description: 'Runs plans that mpc compiled, on NVIDIA GPUs',
  libraries: ['-L' + '${prefix}' / get_option('libdir'), '-lmpcrt'], subdirs: 'mpcrt',
  libraries_private: ['-L' + cuda_libraries[0], '-L' + cuda_libraries[1], '-lcudart_static', '-Wl,-Bdynamic', '-ldl', '-lm', '-lrt', '-lpthread'],
  variables: ['mpc=' + '${prefix}' / get_option('bindir') / 'mpc'])

custom_target('static', input: runtime_static, output: 'libmpcrt.a',
  command: [find_program('write-archive'), '@INPUT@', '@OUTPUT@'], install: true, install_dir: get_option('libdir'))

cmake_folder = get_option('libdir') / 'cmake' / 'mpcrt'
# Relative where it can be, so that the installed tree may be moved.
to_prefix = run_command('realpath', '-ms', '--relative-to', get_option('prefix') / cmake_folder, get_option('prefix'),
  check: true).stdout().strip()
foreach name : ['mpcrtConfig.cmake', 'mpcrtConfigVersion.cmake']
  configure_file(input: name + '.in', output: name, format: 'cmake@', install_dir: cmake_folder, configuration: {
    'bindir': get_option('bindir'),
    'includedir': get_option('includedir'),
    'soversion': runtime_soversion,
    'to_prefix': to_prefix,
    'version': meson.project_version(),
  })
endforeach

custom_target('manual', output: 'mpc.1', command: [find_program('write-manual'), mpc, files('mpc.1.in')], capture: true,
  install: true, install_dir: get_option('mandir') / 'man1')

documents = get_option('datadir') / 'doc' / 'mpc'
install_data('../LICENSE', '../README.md', '../CHANGELOG.md', '../CONTRIBUTING.md', install_dir: documents)
install_data('../benchmarks/README.md', install_dir: documents / 'benchmarks')
install_subdir('../docs', install_dir: documents)
install_subdir('../examples', exclude_files: 'meson.build', install_dir: documents)
install_subdir('../models', install_dir: get_option('datadir') / 'mpc')
