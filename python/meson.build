# A wheel holds what has this tag, and pip builds only the target `wheel`.
wheel = get_option('wheel')
package = wheel ? import('python').find_installation().get_install_dir(pure: false) / 'mpc' : ''
in_wheel = {'install': wheel, 'install_dir': package / 'native', 'install_tag': 'wheel'}

# It takes only the host device from the compiler's library, and so needs none of CUDA's.
mpchost = shared_library('mpchost', '../compiler/execute/host_library.c',
  objects: runtime_static.extract_objects(runtime_api),
  dependencies: compiler, gnu_symbol_visibility: 'hidden', link_args: '-Wl,--exclude-libs,ALL,--gc-sections',
  kwargs: in_wheel)
if not wheel
  subdir_done()
endif

alias_target('wheel', mpchost,
  executable('mpc', '../compiler/cli/main.c', dependencies: cli, install_rpath: cuda_rpath, kwargs: in_wheel),
  shared_library('mpcrt', link_whole: runtime_static, dependencies: runtime_needs, link_args: '-Wl,--gc-sections',
    install_rpath: cuda_rpath, kwargs: in_wheel))
cudart = run_command('sh', '-c', 'realpath -qe "$1/libcudart.so.13" || realpath -e "$2/libcudart.so.13"', 'sh',
  cuda_libraries, check: true).stdout().strip()
configure_file(input: cudart, output: 'libcudart.so.13', copy: true, kwargs: in_wheel)
install_subdir('mpc', exclude_directories: '__pycache__', install_dir: package, strip_directory: true,
  install_tag: 'wheel')
