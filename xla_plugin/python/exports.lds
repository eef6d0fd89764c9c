{
  global: GetPjrtApi; PyInit_*;
  local: *;
};
